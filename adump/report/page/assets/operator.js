// The open operator: its evidence, its neighbours, its values and its record.
import { go, state, watch } from "./address.js";
import { button, byId, command, fields, fill, h, notice, prose } from "./dom.js";
import { cosine, figure } from "./numbers.js";
import { opening, opLink, opLinks, verdictBadge } from "./op-links.js";
import {
  childrenOf,
  measuredAgainst,
  numberOf,
  ops,
  page,
  readersOf,
  rowOf,
  writersOf,
} from "./run.js";
import { listedRows, PARTS } from "./selection.js";
import { sidesSection } from "./sides.js";
import { detailsOf, heldTensors } from "./source.js";
import { restNotice } from "./tensor-notes.js";
import { showTensors, startTensorView, valuesSection } from "./tensor-view.js";

const MOST_INPUTS_LINKED = 12;

const closeOperator = () => go(opening(null));

export function startOperator() {
  const dialog = byId("operator");
  // The event also follows our own close(), by which time another operator may be open.
  dialog.addEventListener("close", () => dialog.open || closeOperator());
  dialog.addEventListener(
    "pointerdown",
    (event) => event.target === dialog && event.offsetX < 0 && closeOperator(),
  );
  watch(["op"], () => drawOperator(dialog));
  startTensorView();
}

async function drawOperator(dialog) {
  const key = state.op;
  showTensors(null);
  if (key === undefined) return dialog.close();
  const row = rowOf(key);
  const body = h("div.body");
  const title =
    row === undefined
      ? `No operator ${key}`
      : [verdictBadge(row), " ", prose(`${numberOf(row)}  ${ops.name[row]}`)];
  const focused = dialog.contains(document.activeElement) && document.activeElement.id;
  fill(
    dialog,
    h(
      "header",
      h("h2", { id: "operator-title", tabindex: -1 }, title),
      h("div.controls", stepButtons(row)),
    ),
    body,
  );
  if (!dialog.open) dialog.showModal();
  byId(/^operator-/.test(focused) ? focused : "operator-title").focus();
  dialog.scrollTop = 0;
  if (row === undefined)
    return fill(body, notice("This report has no such operator. The link may be for another run."));
  const found = await detailsOf(row).catch((error) => error);
  if (key !== state.op) return;
  const details = found instanceof Error ? null : found;
  fill(
    body,
    fields([
      ["type", ops.type[row]],
      ...placeFields(row),
      ...(details?.evidence ?? [ops.detail[row] && ["detail", ops.detail[row]]]),
      figuresField(row),
    ]),
    details?.traceback.length > 0 && h("pre", details.traceback.join("\n")),
    h(
      "section",
      { id: "flow" },
      h("h3", "Data flow"),
      fields(flowFields(row, details)) || h("p.muted", "No other operator is linked with it."),
    ),
    found instanceof Error && notice(prose(found.message)),
    found === null &&
      restNotice("This run is too large for the file to hold this operator's record."),
    details?.sides && sidesSection(details.sides),
    valuesSection,
    details && recordSection(details),
  );
  showTensors(row, details?.tensors ?? heldTensors(row));
}

function stepButtons(row) {
  const rows = listedRows();
  const at = rows.indexOf(row);
  const step = (id, text, other) =>
    button(id, text, () => go(opening(other)), at < 0 || other === undefined);
  return [
    button("operator-values", "Values", () => valuesSection.scrollIntoView()),
    step("operator-previous", "Previous", rows[at - 1]),
    step("operator-next", "Next", rows[at + 1]),
    button("operator-close", "Close", closeOperator),
  ];
}

function placeFields(row) {
  const parts = PARTS.filter(({ key }) => ops[key][row] !== null).map(
    ({ key, title }) => `${title.toLowerCase()} ${ops[key][row]}`,
  );
  const firsts = page.answer.nonfinite.filter((first) => first.row === row);
  return [
    parts.length > 0 && ["in", parts.join(", ")],
    ...firsts.map(({ kind, text }) => [`first ${kind}`, text]),
  ];
}

function figuresField(row) {
  const figures = [
    ["error / bound", figure(ops.ratio[row])],
    ["relative error", figure(ops.relative[row])],
    ["cosine", cosine(ops.cosineGap[row])],
  ].filter(([, text]) => text);
  const against = ops.against[row] && `, against ${measuredAgainst(row)}`;
  return (
    figures.length > 0 && ["figures", figures.map((pair) => pair.join(" ")).join(", ") + against]
  );
}

function flowFields(row, details) {
  const inputs = writersOf(row).map((writers, slot) => {
    const tensor = details?.tensors.find(({ input }) => input === slot);
    const about = [tensor?.name, tensor?.signature].filter((part) => part).join("  ");
    const from = writers.length ? opLinks(writers) : h("span.muted", "  from no recorded operator");
    return [tensor?.label ?? `input ${slot}`, [prose(about), from]];
  });
  const rest = inputs.splice(MOST_INPUTS_LINKED);
  const [readers, children] = [readersOf(row), childrenOf(row)];
  return [
    ops.origin[row] !== null && ["origin", opLink(ops.origin[row])],
    ops.parent[row] !== null && ["inside", opLink(ops.parent[row])],
    ...inputs,
    rest.length > 0 && ["", h("details", h("summary", `${rest.length} more inputs`), fields(rest))],
    children.length > 0 && ["contains", opLinks(children)],
    readers.length > 0 && ["read by", opLinks(readers)],
  ];
}

function recordSection({ record, rule, commands }) {
  const next = commands.map(([label, line]) => [label, command(line)]);
  return h(
    "section",
    { id: "record" },
    h("h3", "Record"),
    fields([...record, ["rule", rule], ...next]),
  );
}
