// The values of the open operator: one tensor at a time, beside what it should be.
import { cleared, go, state, watch } from "./address.js";
import { chart, draggedRange } from "./charts.js";
import { colouringsOf } from "./colourings.js";
import { button, command, fill, grid, h, labelled, menu, notice, prose } from "./dom.js";
import { worstFirst } from "./elements.js";
import { againstWords } from "./error-chart.js";
import { count, plural } from "./numbers.js";
import { TENSOR_KEYS } from "./op-links.js";
import { elementFields, indexText, standing } from "./readout.js";
import { page } from "./run.js";
import { boxAt, contains, parseIndex, parseSlice, sizeOf, sliceText, wholeBox } from "./slices.js";
import { holdsTensor, tensorOf } from "./source.js";
import {
  axisMenus,
  choose,
  indexBox,
  onMapKey,
  showBox,
  sliceBoxes,
  zoomButtons,
} from "./tensor-controls.js";
import { mapFigure, mapLegend } from "./tensor-map.js";

const WORST_LISTED = 8;

const pickers = h("div.controls");
const remarks = h("div");
const slicers = h("div.controls");
const mapCanvas = h("div.chart", {
  id: "map",
  tabindex: 0,
  role: "application",
  "aria-label": "Map of the tensor. Arrow keys choose an element; plus and minus zoom.",
});
const underMap = h("div");
const valuesBody = h("div", slicers, mapCanvas, underMap);

export const valuesSection = h(
  "section",
  { id: "values" },
  h("h3", "Values"),
  pickers,
  remarks,
  valuesBody,
);

let subject = null; // the open operator's row and tensors
let shownView = null;
let drawings = 0;

/** Keeps the last result of a slow function, by its key. */
function lastOf() {
  let last = {};
  return (key, compute) => {
    if (last.key !== key) last = { key, value: compute() };
    last.value.catch(() => last.key === key && (last = {}));
    return last.value;
  };
}

const [lastTensor, lastRead] = [lastOf(), lastOf()];

const drawMap = chart(mapCanvas, {
  plotly_click: ({ points }) => {
    const [row, column] = points[0].pointIndex;
    choose(shownView, shownView.cells.rows[row][column].index, { replace: true });
  },
  plotly_doubleclick: () => showBox(shownView, wholeBox(shownView.tensor.shape)),
  plotly_relayout: (event) => {
    const box = [...shownView.box];
    ["yaxis", "xaxis"].forEach((name, side) => {
      const [axis, range] = [shownView.plane[side], draggedRange(event, name)];
      if (axis === null || !range) return;
      const [start, last] = range.map((end) =>
        Math.min(Math.max(Math.round(end), box[axis][0]), box[axis][1] - 1),
      );
      box[axis] = [start, last + 1];
    });
    if (!contains(box, shownView.box)) showBox(shownView, box);
  },
});

export function startTensorView() {
  mapCanvas.addEventListener("keydown", (event) => onMapKey(shownView, event));
  watch(TENSOR_KEYS, drawValues);
}

/** Show an operator's tensors, or with null none. */
export function showTensors(row, tensors) {
  subject = tensors?.length ? { row, tensors } : null;
  valuesSection.hidden = !subject;
  valuesBody.hidden = true;
  drawValues();
}

export const restNotice = (text) =>
  notice(h("p", `${text} For every value, run:`), command(page.commands.view));

async function drawValues() {
  const drawing = ++drawings;
  if (!subject) return;
  const { row, tensors } = subject;
  const entry =
    tensors.find(({ label }) => label === state.tensor) ??
    tensors.find((one) => !("noData" in one)) ??
    tensors[0];
  const against = entry.against.includes(state.against) ? state.against : (entry.against[0] ?? "");
  const slow = setTimeout(
    () => drawing === drawings && fill(remarks, notice("Reading the values…")),
    300,
  );
  valuesSection.setAttribute("aria-busy", "true");
  fill(
    pickers,
    tensorMenus(entry, against),
    shownView?.key === `${row}|${entry.label}|${against}` && colourMenu(shownView),
  );
  const found = await viewOf(row, entry.label, against).catch((error) => error);
  clearTimeout(slow);
  if (drawing !== drawings) return;
  const finding =
    against === entry.against[0] &&
    entry.finding &&
    h("p.wrong", prose(`${entry.label}: ${entry.finding}`));
  valuesBody.hidden = !found || found instanceof Error;
  if (valuesBody.hidden) {
    fill(pickers, tensorMenus(entry, against));
    fill(remarks, finding, missingNotice(entry, found));
  } else {
    shownView = found;
    fill(pickers, tensorMenus(entry, against), colourMenu(found));
    fill(remarks, finding, h("p.muted", prose(found.tensor.note)));
    fill(slicers, axisMenus(found), sliceBoxes(found));
    fill(
      underMap,
      h("div.controls", mapLegend(found, found.complete), h("span.push"), zoomButtons(found)),
      coverage(found),
      elementPart(found),
      worstPart(found),
    );
    await drawMap((width) => mapFigure(found, width));
  }
  if (drawing === drawings) valuesSection.setAttribute("aria-busy", "false");
}

/** All that is drawn, from the address. What does not fit the tensor gives way to the default. */
async function viewOf(row, label, against) {
  const key = `${row}|${label}|${against}`;
  const tensor = await lastTensor(key, () => tensorOf(row, label, against));
  if (!tensor) return null;
  const { shape } = tensor;
  const axes = parseIndex(state.axes ?? "", [shape.length, shape.length]);
  const plane = axes && axes[0] !== axes[1] ? axes : tensor.plane;
  const box = (state.slice && parseSlice(state.slice, shape)) || tensor.start;
  const { elements, complete } = await lastRead(`${key}|${box}|${plane}`, () =>
    tensor.read(box, plane),
  );
  const inBox = elements.within(box).sort(worstFirst);
  const isShown = (index) => index && contains(box, boxAt(index));
  const chosen = [parseIndex(state.at ?? "", shape), tensor.worst, inBox[0]?.index].find(isShown);
  const held = (some) => some.within(boxAt(chosen))[0];
  const element =
    chosen && (held(elements) ?? held((await tensor.read(boxAt(chosen), plane)).elements));
  const colourings = colouringsOf(tensor);
  const colourKey = Object.hasOwn(colourings, state.colour)
    ? state.colour
    : Object.keys(colourings)[0];
  const cells = elements.cells(box, plane);
  return {
    key,
    tensor,
    plane,
    box,
    complete,
    inBox,
    chosen,
    element,
    cells,
    colourings,
    colourKey,
    colouring: colourings[colourKey],
  };
}

function tensorMenus(entry, against) {
  const { row, tensors } = subject;
  const title = ({ label, name, signature, against }) =>
    [label, name, signature, !holdsTensor(row, label, against[0] ?? "") && "(not in this file)"]
      .filter((part) => part)
      .join("  ");
  const pick = (tensor) => go({ ...cleared(TENSOR_KEYS), tensor });
  const sources = entry.against.map((one) => [one, againstWords(one)]);
  return [
    labelled(
      "Tensor",
      menu(
        "tensor",
        tensors.map((one) => [one.label, title(one)]),
        entry.label,
        pick,
      ),
    ),
    sources.length > 1 &&
      labelled(
        "Against",
        menu("against", sources, against, (value) => go({ against: value })),
      ),
  ];
}

function colourMenu({ colourings, colourKey }) {
  const choices = Object.entries(colourings).map(([key, { title }]) => [key, title]);
  return labelled(
    "Colour by",
    menu("colour", choices, colourKey, (value) => go({ colour: value })),
  );
}

function missingNotice(entry, error) {
  if ("noData" in entry)
    return notice(prose(`The dump holds no values of ${entry.label}. ${entry.noData}`));
  if (error) return notice(prose(error.message));
  return restNotice(
    `This file does not hold ${entry.label}: it keeps up to ${page.valuesBudget / 1e6} MB of values, around the faults first.`,
  );
}

/** What a cell stands for, and what the offline file lacks of this slice. */
function coverage(view) {
  const { tensor, box, cells, complete, inBox } = view;
  const perCell = sizeOf(box) / (cells.down.count * cells.across.count);
  const which = tensor.against ? "worst" : "largest";
  const cell =
    perCell > 1
      ? `Each cell shows the ${which} of about ${plural(Math.round(perCell), "element")}.`
      : "Each cell is one element.";
  const part =
    sizeOf(box) < sizeOf(wholeBox(tensor.shape)) &&
    ` This slice is ${count(sizeOf(box))} of ${count(sizeOf(wholeBox(tensor.shape)))} elements.`;
  const isCut = tensor.window && !contains(tensor.window, box);
  const exact =
    isCut &&
    ` This file holds every element of [${sliceText(tensor.window, tensor.shape).replaceAll(",", ", ")}]. `;
  return [
    h(
      "p.muted",
      complete && cell,
      part,
      " Click a cell to read it, or drag to zoom.",
      exact,
      isCut && button("zoom-held", "Show that part", () => showBox(view, tensor.window)),
    ),
    !complete &&
      restNotice(
        `This file holds only ${count(inBox.length)} of the ${count(sizeOf(box))} elements of this slice, so worse ones may be missing here.`,
      ),
  ];
}

function elementPart(view) {
  const { tensor, chosen, element } = view;
  const figures =
    element &&
    elementFields(element, tensor).map(([label, text]) =>
      h("div.control", h("span", label), h("output", { "data-field": label }, text)),
    );
  const verdict = element && standing(element, tensor);
  return [
    h(
      "div.controls.readout",
      { id: "element" },
      indexBox(view),
      figures,
      verdict && h(`span.badge.${element.outside ? "fault" : "unchecked"}`, verdict),
    ),
    chosen && !element && restNotice(`This file does not hold the element ${indexText(chosen)}.`),
  ];
}

function worstPart(view) {
  const { tensor, inBox, cells } = view;
  if (inBox.length < 2) return null;
  const worst = cells.rows
    .flat()
    .filter((element) => element)
    .sort(worstFirst)
    .slice(0, WORST_LISTED);
  const pick = (element) =>
    h(
      "button.plain",
      { id: `worst-${element.flat}`, type: "button", onclick: () => choose(view, element.index) },
      indexText(element.index),
    );
  const columns = elementFields(worst[0], tensor).map(([title], at) => ({
    title,
    kind: "number",
    cell: (element) => elementFields(element, tensor, true)[at][1],
  }));
  const title = `The ${tensor.against ? "worst" : "largest"} cells of this map`;
  return h(
    "div.scrolls",
    { id: "worst" },
    h("h4", title),
    grid([{ title: "index", cell: pick }, ...columns], worst),
  );
}
