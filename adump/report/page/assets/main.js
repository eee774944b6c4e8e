// Starts each part of the page. document.py joins these modules into one script, so their
// top-level names must all differ.
import { link, state, watch } from "./address.js";
import { drawAnswer } from "./answer.js";
import { byId, fill } from "./dom.js";
import { startErrorChart } from "./error-chart.js";
import { startFilterBar } from "./filter-bar.js";
import { startTable } from "./op-table.js";
import { startOperator } from "./operator.js";
import { startRanking } from "./ranking.js";
import { page } from "./run.js";
import { startTree } from "./tree.js";

drawAnswer();
watch(["view"], () => {
  const chosen = state.view ?? (page.ranking ? "precision" : "operators");
  const tab = (view, text) =>
    link({ view }, { id: `view-${view}`, "aria-current": view === chosen && "page" }, text);
  fill(byId("views"), tab("operators", "Operators"), tab("precision", "Precision"));
  byId("operators").hidden = chosen === "precision";
  byId("ranking").hidden = chosen !== "precision";
});
startFilterBar();
startTable();
startTree();
startErrorChart();
startRanking();
startOperator();
