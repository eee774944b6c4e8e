// The page's data, and the table of operators. An operator is known by its row in that table.
import { byId } from "./dom.js";
import { summed, unpackJson } from "./packing.js";

export const page = JSON.parse(byId("data").textContent);

const stored = await unpackJson(page.table);

/** A column for each property. One of text also has its distinct `words`, and each row's `place`. */
export const ops = { ...stored.numbers };
for (const name of ["index", "expectedIndex", "parent", "origin"]) {
  ops[name] = ops[name].map((offset, row) => (offset === null ? null : row + offset));
}
for (const [name, { words, steps }] of Object.entries(stored.texts)) {
  const place = summed(steps);
  ops[name] = Object.assign(
    place.map((at) => words[at]),
    { words, place },
  );
}

export const allRows = [...ops.index.keys()];

/** The worst first. */
export const VERDICTS = ["failed", "fault", "unmatched", "inherited", "unchecked", "match"];

/** A view, say: there is nothing to check in it. */
export const isIdle = (row) => ops.verdict[row] === "unchecked" && !ops.computes[row];

/** For each input, the rows that wrote it. */
export const writersOf = (row) => ops.reads[row].map((offsets) => offsets.map((by) => row + by));

export function readersOf(row) {
  const isThis = (reader) => ops.reads[reader].some((offsets) => offsets.includes(row - reader));
  return allRows.slice(row + 1).filter(isThis);
}

export const childrenOf = (row) => allRows.filter((other) => ops.parent[other] === row);

/** How the address names an operator: by its index, or by "e" and its index in the expected run. */
export function keyOf(row) {
  if (ops.index[row] !== null) return String(ops.index[row]);
  return `e${ops.expectedIndex[row]}${ops.rank[row] === null ? "" : `r${ops.rank[row]}`}`;
}

export const rowOf = (key) => allRows.find((row) => keyOf(row) === key);

export const numberOf = (row) =>
  ops.index[row] === null ? `expected op ${ops.expectedIndex[row]}` : `op ${ops.index[row]}`;

const AGAINST_WORDS = {
  reference: "its reference",
  dump: "the other run",
  region: "the other program, in float64",
  poison: "the poison",
  optimised: "its nodes without the optimiser",
};

export const againstWords = (against) => AGAINST_WORDS[against];

/** What an operator's figures are against. */
export const measuredAgainst = (row) =>
  againstWords(ops.against[row]) + (ops.masked[row] ? ", without its mask" : "");

/** A path's steps, each with the separator before it. A number stays with its name: "layers.3". */
export const stepsOf = (path) =>
  path.match(/[./]*(?:\d+(?=$|[./])|[^./]+(?:[./]\d+(?=$|[./]))?)/g) ?? [];
