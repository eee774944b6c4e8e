// Links that open an operator.
import { cleared, link } from "./address.js";
import { badge, h, prose } from "./dom.js";
import { count } from "./numbers.js";
import { isIdle, keyOf, numberOf, ops } from "./run.js";

const LINKS_AT_FIRST = 6;
const MOST_LINKS = 500;

/** The parts of the address that describe the open tensor. */
export const TENSOR_KEYS = ["tensor", "against", "slice", "axes", "at", "colour"];

/** The change of the address that opens an operator, or with null closes it. */
export const opening = (row, more = {}) => ({
  ...cleared(TENSOR_KEYS),
  op: row === null ? null : keyOf(row),
  ...more,
});

export const nanBadge = (text = "NaN") => h("span.badge.nonfinite", text);

export function verdictBadge(row) {
  if (isIdle(row))
    return h(
      "span.badge.unchecked",
      { title: "It computes nothing, so there is nothing to check." },
      "unchecked",
    );
  return [badge(ops.verdict[row]), ops.holdsNan[row] > 0 && [" ", nanBadge()]];
}

export const opLink = (row) =>
  h(
    "span.op",
    verdictBadge(row),
    " ",
    link(opening(row), {}, prose(`${numberOf(row)}  ${ops.name[row]}`)),
  );

export function opLinks(rows) {
  const lines = rows.slice(0, MOST_LINKS).map((row) => h("div", opLink(row)));
  const rest = lines.splice(LINKS_AT_FIRST);
  const more = h("summary", `${count(rows.length - LINKS_AT_FIRST)} more`);
  const cut = rows.length > MOST_LINKS && `and ${count(rows.length - MOST_LINKS)} others`;
  return [lines, rest.length > 0 && h("details", more, rest, cut)];
}
