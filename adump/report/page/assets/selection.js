// Which operators the filter lets through, and in what order.
import { state } from "./address.js";
import { INFINITE } from "./numbers.js";
import { allRows, isIdle, ops } from "./run.js";

/** The columns that divide a run into like parts, of those in which this run has several. */
export const PARTS = [
  ["step", "Step"],
  ["trainStep", "Training step"],
  ["token", "Token"],
  ["rank", "Rank"],
]
  .map(([key, title]) => {
    const values = [...new Set(ops[key])].filter((value) => value !== null).sort((a, b) => a - b);
    return { key, title, values };
  })
  .filter(({ values }) => values.length > 1);

export const PART_KEYS = PARTS.map(({ key }) => key);
export const FILTER_KEYS = ["find", "module", "index", "verdict", ...PART_KEYS];

/** The figures that the table sorts by and the chart draws. Larger is worse in each. */
export const FIGURES = {
  ratio: "error / bound",
  relative: "relative error",
  cosineGap: "1 - cosine",
  added: "added error",
};

const literal = (text) => text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");

/** Any part of a text, with * and ? as in a shell. A number is whole, so 1 does not find 10. */
function patternTest(pattern) {
  const pieces = pattern.split("*").filter((piece) => piece);
  const expressions = pieces.map((piece, at) => {
    const start = at === 0 && /^\d/.test(pattern) ? "(?<!\\d)" : "";
    const end = at === pieces.length - 1 && /\d$/.test(pattern) ? "(?!\\d)" : "";
    return new RegExp(start + piece.split("?").map(literal).join(".") + end, "gi");
  });
  // One piece after the other: a single expression could take exponential time.
  return (text) => {
    let from = 0;
    return expressions.every((expression) => {
      expression.lastIndex = from;
      return expression.test(text) && (from = expression.lastIndex);
    });
  };
}

/** A module and all inside it. What is no path from the top may be whole parts of any path. */
function moduleTest(module) {
  const parts = literal(module.replace(/(?<=.)[./]$/, "")).replaceAll("\\*", "[^./]*");
  const fromTop = new RegExp(`^${parts}($|[./])`);
  const isFromTop = ops.module.words.some((path) => fromTop.test(path));
  const expression = isFromTop ? fromTop : new RegExp(`(^|[./])${parts}($|[./])`);
  return (path) => expression.test(path);
}

/** Text such as "3, 10-20, 50-" as [low, high] pairs; null if it is not that. */
export function indexRanges(text) {
  const found = text
    .split(",")
    .filter((part) => part.trim())
    .map((part) => /^\s*(\d+)\s*(-\s*(\d*))?\s*$/.exec(part));
  if (found.includes(null)) return null;
  return found.map(([, low, dash, high]) => [
    Number(low),
    dash ? Number(high || Infinity) : Number(low),
  ]);
}

/** A test of rows that asks about each distinct text only once. */
function byWords(column, test) {
  const fits = column.words.map(test);
  return (row) => fits[column.place[row]];
}

function rowTest(key, value) {
  if (key === "module") return byWords(ops.module, moduleTest(value));
  if (key === "verdict") return byWords(ops.verdict, (word) => value.split(",").includes(word));
  if (key === "find") {
    const fits = patternTest(value);
    const tests = [ops.name, ops.type, ops.detail].map((column) => byWords(column, fits));
    return (row) => tests.some((test) => test(row));
  }
  if (key === "index") {
    const ranges = indexRanges(value) ?? [];
    const isIn = (index) =>
      index !== null && ranges.some(([low, high]) => low <= index && index <= high);
    return (row) => isIn(ops.index[row]);
  }
  return (row) => String(ops[key][row]) === value;
}

/** In the order of the run, the rows that pass these parts of the filter. */
export function filteredRows(keys = FILTER_KEYS) {
  const tests = keys
    .filter((key) => state[key]?.trim())
    .map((key) => rowTest(key, state[key].trim()));
  return allRows.filter((row) => tests.every((test) => test(row)));
}

const notablePlace = new Map(ops.notable.map((row, place) => [row, place]));
const GROUP_OF_VERDICT = { unmatched: 1, inherited: 2, match: 3, unchecked: 4 };

/** The faults and the first NaN; what differs; matches, the nearest to its bound first; the rest. */
function importance(row) {
  if (notablePlace.has(row)) return notablePlace.get(row) / notablePlace.size;
  const group = isIdle(row) ? 5 : (GROUP_OF_VERDICT[ops.verdict[row]] ?? 1);
  return ops.verdict[row] === "match" ? group + 0.9 / (1 + (ops.ratio[row] ?? 0)) : group;
}

function sortKey(sort) {
  const name = sort.replace(/^-/, "");
  const sign = name === sort ? 1 : -1;
  if (name === "index") return (row) => sign * row;
  if (!Object.hasOwn(FIGURES, name)) return importance;
  return (row) => (ops[name][row] === null ? 1.5 * INFINITE : -sign * ops[name][row]);
}

let lastListed = {};

/** The filtered rows in the table's order. */
export function listedRows() {
  const about = JSON.stringify([...FILTER_KEYS, "sort"].map((key) => state[key]));
  if (lastListed.about !== about) {
    const keys = Float64Array.from(allRows, sortKey(state.sort ?? ""));
    lastListed = { about, rows: filteredRows().sort((a, b) => keys[a] - keys[b]) };
  }
  return lastListed.rows;
}
