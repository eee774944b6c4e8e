// The top of the page: what the terminal says, with links.
import { link } from "./address.js";
import { badge, byId, command, fields, fill, grid, h, prose } from "./dom.js";
import { count } from "./numbers.js";
import { nanBadge, opening } from "./op-links.js";
import { numberOf, ops, page } from "./run.js";

const LONGEST_TITLE = 140; // characters; a longer opening is set as a paragraph
const OUTPUTS_IN_SIGHT = 4;
const VERDICT_OF_STATE = {
  differs: "fault",
  "not compared": "unchecked",
  "rounding only": "inherited",
};

export function drawAnswer() {
  const { answer } = page;
  const [first, ...later] = answer.faults;
  byId("answer").className = answer.tone;
  fill(
    byId("answer"),
    h(
      answer.opening.length > LONGEST_TITLE ? "h1.long" : "h1",
      h("span.headline", answer.headline),
      " ",
      prose(answer.opening || first?.title || ""),
    ),
    fields([
      answer.doubts.length > 0 && ["why amber", answer.doubts.join("; ")],
      ...answer.partings,
      ...answer.nonfinite.map(nonfiniteField),
    ]),
    first && h("section.finding", answer.opening && h("h2", faultTitle(first)), faultBody(first)),
    later.map((fault) => h("details.finding", h("summary", faultTitle(fault)), faultBody(fault))),
    answer.moreFaults > 0 &&
      h("p", `${count(answer.moreFaults)} more are at the top of the table.`),
    outputsPart(answer),
    h(
      "p.summary",
      h("b", answer.summary),
      prose(` in ${answer.actual}`),
      answer.expected && prose(`, against ${answer.expected}`),
    ),
    fields([...answer.remarks, page.ranking && ["precision", page.ranking.headline]]),
  );
}

function nonfiniteField({ kind, text, row }) {
  return [`first ${kind}`, row === null ? text : link(opening(row), {}, prose(text))];
}

const faultTitle = (fault) => [badge(ops.verdict[fault.row]), " ", prose(fault.title)];

function faultBody(fault) {
  const commands = fault.commands.map(([label, line]) => [label, command(line)]);
  return [
    fields([...fault.fields, ...commands]),
    link(opening(fault.row), { class: "action" }, `Open ${numberOf(fault.row)} and its values`),
  ];
}

function outputsPart({ outputs, outputCount }) {
  if (!outputs.length) return null;
  const name = ({ row, name }) =>
    row === null ? prose(name) : link(opening(row, { against: "dump" }), {}, prose(name));
  const state = ({ state, holds }) => [
    h(`span.badge.${VERDICT_OF_STATE[state] ?? "match"}`, state),
    holds && [" ", nanBadge(holds)],
  ];
  const columns = [
    { title: "state", cell: state },
    { title: "result", cell: name },
    { title: "type", cell: (output) => output.signature },
    { title: "against the expected run", kind: "wide", cell: (output) => prose(output.detail) },
  ];
  const cut = outputCount > outputs.length && `The worst ${outputs.length}; --json lists them all.`;
  return h(
    "details",
    { id: "outputs", open: outputCount <= OUTPUTS_IN_SIGHT },
    h("summary", `Final outputs (${count(outputCount)})`),
    grid(columns, outputs),
    cut,
  );
}
