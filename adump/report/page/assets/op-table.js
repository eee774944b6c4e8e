// The table of operators. Only one page of it is ever in the document.
import { go, link, state, watch } from "./address.js";
import { button, byId, fill, grid, h, labelled, menu, prose } from "./dom.js";
import { cosine, count, figure } from "./numbers.js";
import { nanBadge, opening, verdictBadge } from "./op-links.js";
import { ops, page } from "./run.js";
import { FILTER_KEYS, listedRows, PARTS } from "./selection.js";

const ROWS_PER_PAGE = 50;
const ORDERS = [
  ["", "what matters first"],
  ["index", "order of the run"],
  ["ratio", "error / bound, largest first"],
  ["relative", "relative error, largest first"],
  ["cosineGap", "cosine, lowest first"],
  ["added", "added error, largest first"],
];

const BRIEFLY_AGAINST = {
  reference: "reference",
  dump: "other run",
  region: "other run in float64",
  poison: "poison",
  optimised: "unoptimised",
};

export function startTable() {
  watch([...FILTER_KEYS, "sort", "page"], drawTable);
}

function drawTable() {
  const rows = listedRows();
  const pages = Math.max(Math.ceil(rows.length / ROWS_PER_PAGE), 1);
  const current = Math.min(Math.max(parseInt(state.page) || 1, 1), pages);
  const start = (current - 1) * ROWS_PER_PAGE;
  const shown = rows.slice(start, start + ROWS_PER_PAGE);
  const range = `${count(start + 1)} to ${count(start + shown.length)} of ${count(rows.length)}`;
  const turn = (number) => {
    go({ page: number > 1 ? number : null });
    if (byId("table").getBoundingClientRect().top < 0) byId("table").scrollIntoView();
  };
  const pager = (place) =>
    pages > 1 && [
      button(`previous-${place}`, "Previous", () => turn(current - 1), current === 1),
      button(`next-${place}`, "Next", () => turn(current + 1), current === pages),
    ];
  const order = menu("sort", ORDERS, state.sort?.replace(/^-/, ""), (sort) =>
    go({ sort, page: null }),
  );
  const status = h(
    "span.push",
    { id: "shown", role: "status" },
    rows.length ? range : "No operator fits the filter",
  );
  fill(
    byId("table"),
    h("div.controls", labelled("Sort by", order), status, pager("top")),
    shown.length > 0 && grid(tableColumns(), shown, clickableRow),
    h("div.controls", h("span.push"), pager("bottom")),
  );
}

function clickableRow(row) {
  const onclick = (event) =>
    event.target.closest("a") || String(getSelection()) || go(opening(row));
  return { class: "opens", onclick };
}

function tableColumns() {
  const index = (row) => String(ops.index[row] ?? `(${ops.expectedIndex[row]})`);
  const part = ({ key, title }) => ({
    title: title.toLowerCase(),
    kind: "number",
    cell: (row) => String(ops[key][row] ?? ""),
  });
  return [
    sortable("index", "op", index),
    { title: "verdict", cell: verdictBadge },
    { title: "operator", kind: "wide", cell: operatorCell },
    ...PARTS.map(part),
    sortable("ratio", "error / bound", (row) => figure(ops.ratio[row])),
    sortable("relative", "relative error", (row) => figure(ops.relative[row])),
    sortable("cosineGap", "cosine", (row) => cosine(ops.cosineGap[row])),
    { title: "against", kind: "remark", cell: againstCell },
  ];
}

function againstCell(row) {
  if (ops.ratio[row] === null && ops.relative[row] === null) return "";
  return [BRIEFLY_AGAINST[ops.against[row]], ops.masked[row] > 0 && " (mask left out)"];
}

function sortable(key, title, cell) {
  const isSorted = state.sort?.replace(/^-/, "") === key;
  const rises = ["index", "cosineGap"].includes(key) === (state.sort === key);
  const onclick = () => go({ sort: state.sort === key ? `-${key}` : key, page: null });
  return {
    title,
    cell,
    kind: "number",
    header: h("button", { id: `sort-${key}`, type: "button", onclick }, title),
    attributes: { "aria-sort": isSorted && (rises ? "ascending" : "descending") },
  };
}

function operatorCell(row) {
  const made = page.answer.nonfinite.filter((first) => first.row === row);
  const isTelling = !ops.detail[row].startsWith("paired by");
  return [
    link(opening(row), { class: "name" }, prose(ops.name[row] || "(no name)")),
    " ",
    h("span.muted", prose(ops.type[row])),
    made.map(({ kind }) => [" ", nanBadge(`first ${kind}`)]),
    isTelling && h("div.detail", prose(ops.detail[row])),
  ];
}
