// The tree of modules, with each one's worst verdict and the most error that it added.
import { cleared, link, state, watch } from "./address.js";
import { badge, button, byId, fill, h, prose } from "./dom.js";
import { count, figure, plural } from "./numbers.js";
import { nanBadge } from "./op-links.js";
import { allRows, isIdle, ops, stepsOf, VERDICTS } from "./run.js";
import { filteredRows, PART_KEYS, PARTS } from "./selection.js";

const CHILDREN_AT_A_TIME = 100;
const NO_VERDICT = VERDICTS.length;

const unfolded = new Map(); // how many children each unfolded path shows

const noTotal = () => ({ size: 0, worst: NO_VERDICT, added: null, holdsNan: false });

const newNode = (path, name) => ({ path, name, children: new Map(), ...noTotal() });

function addTo(node, { size, worst, added, holdsNan }) {
  node.holdsNan ||= holdsNan;
  node.size += size;
  node.worst = Math.min(node.worst, worst);
  if (added !== null) node.added = Math.max(node.added ?? 0, added);
}

function builtTree(rows, name) {
  const totals = new Map();
  for (const row of rows) {
    if (!totals.has(ops.module[row])) totals.set(ops.module[row], noTotal());
    const worst = isIdle(row) ? NO_VERDICT : VERDICTS.indexOf(ops.verdict[row]);
    addTo(totals.get(ops.module[row]), {
      size: 1,
      worst,
      added: ops.added[row],
      holdsNan: ops.holdsNan[row] > 0,
    });
  }
  const root = newNode("", name);
  for (const [path, total] of totals) {
    let node = root;
    addTo(root, total);
    for (const step of stepsOf(path)) {
      if (!node.children.has(step))
        node.children.set(step, newNode(node.path + step, step.replace(/^[./]+/, "")));
      addTo((node = node.children.get(step)), total);
    }
  }
  return root;
}

function unfoldTo(path) {
  let above = "";
  for (const step of stepsOf(path)) {
    if (!unfolded.has(above)) unfolded.set(above, CHILDREN_AT_A_TIME);
    above += step;
  }
}

export function startTree() {
  if (!ops.module.words.some((path) => path)) return byId("modules").remove();
  const isBeside = matchMedia("(min-width: 1100px)");
  (isBeside.onchange = () => (byId("modules").open = isBeside.matches))();
  let root;
  const draw = () => {
    const head = h(
      "div.node.muted",
      h("span.label", "module"),
      h("span", "worst"),
      h("span.number", "added error"),
    );
    fill(byId("tree"), head, chosenParts() && wholeRunLine(), h("ul", treeItem(root, draw)));
  };
  unfolded.set("", CHILDREN_AT_A_TIME);
  if (ops.notable.length) unfoldTo(ops.module[ops.notable[0]]);
  watch(PART_KEYS, () => {
    root = builtTree(filteredRows(PART_KEYS), chosenParts() || "whole run");
    if (!ops.notable.length) unfoldTo(`${largestBranch(root).path}.any`);
    draw();
  });
  watch(["module"], () => {
    unfoldTo(state.module ?? "");
    draw();
  });
}

/** Such as "step 1, rank 0". The tree holds only those. */
const chosenParts = () =>
  PARTS.filter(({ key }) => state[key]?.trim())
    .map(({ key, title }) => `${title.toLowerCase()} ${state[key]}`)
    .join(", ");

let wholeRun;

/** It stands above the tree of a part, so that a clean part is not taken for a clean run. */
function wholeRunLine() {
  wholeRun ??= builtTree(allRows, "whole run");
  const everything = { ...cleared(PART_KEYS), module: null, page: null };
  return h(
    "div.node",
    h("span.fold"),
    link(everything, { id: "whole-run", class: "label" }, wholeRun.name),
    totalCells(wholeRun),
  );
}

const totalCells = (node) => [
  node.holdsNan && nanBadge(),
  node.worst < NO_VERDICT && badge(VERDICTS[node.worst]),
  h("span.number", figure(node.added, 2)),
];

/** Down from the root, for as long as one child holds nearly all the operators. */
function largestBranch(node) {
  const largest = [...node.children.values()].find((child) => child.size > 0.8 * node.size);
  return largest ? largestBranch(largest) : node;
}

function treeItem(node, draw) {
  const most = unfolded.get(node.path);
  const show = (number) => {
    if (number) unfolded.set(node.path, number);
    else unfolded.delete(node.path);
    draw();
  };
  const fold = h("button.fold", {
    id: `fold-${node.path}`,
    type: "button",
    "aria-expanded": String(Boolean(most)),
    "aria-label": `Modules inside ${node.name}`,
    onclick: () => show(most ? 0 : CHILDREN_AT_A_TIME),
  });
  const isChosen = (state.module ?? "") === node.path;
  const attributes = {
    id: `module-${node.path}`,
    class: "label",
    title: plural(node.size, "operator"),
  };
  const line = h(
    isChosen ? "div.node.chosen" : "div.node",
    node.children.size ? fold : h("span.fold"),
    link(
      { module: node.path, page: null },
      { ...attributes, "aria-current": isChosen && "true" },
      prose(node.name),
    ),
    totalCells(node),
  );
  if (!most) return h("li", line);
  // In a long list, a module that holds a fault or the chosen one is shown wherever it stands.
  const isDue = (child) =>
    child.worst <= VERDICTS.indexOf("fault") ||
    unfolded.has(child.path) ||
    child.path === state.module;
  const children = [...node.children.values()];
  const shown = [...children.slice(0, most), ...children.slice(most).filter(isDue).slice(0, most)];
  const left = children.length - shown.length;
  const more = () => show(most + CHILDREN_AT_A_TIME);
  const last = left > 0 && h("li", button(`more-${node.path}`, `${count(left)} more`, more));
  return h(
    "li",
    line,
    h(
      "ul",
      shown.map((child) => treeItem(child, draw)),
      last,
    ),
  );
}
