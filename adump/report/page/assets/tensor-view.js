// The values of the open operator: one tensor at a time, beside what it should be.
import { cleared, go, state, watch } from "./address.js";
import { chart, draggedRange } from "./charts.js";
import { colouringsOf } from "./colourings.js";
import { fill, h, labelled, menu, notice, prose } from "./dom.js";
import { worstFirst } from "./elements.js";
import { TENSOR_KEYS } from "./op-links.js";
import { againstWords } from "./run.js";
import { boxAt, contains, parseIndex, parseSlice, wholeBox } from "./slices.js";
import { holdsTensor, tensorOf } from "./source.js";
import {
  axisMenus,
  choose,
  onMapKey,
  showBox,
  sliceBoxes,
  zoomButtons,
} from "./tensor-controls.js";
import { mapFigure, mapLegend } from "./tensor-map.js";
import { coverage, elementPart, missingNotice, worstPart } from "./tensor-notes.js";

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
      h("div.controls", mapLegend(found, found.complete), h("span.together", zoomButtons(found))),
      elementPart(found),
      coverage(found),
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
  const sources = entry.against.map((one) => [
    one,
    againstWords(one) + (holdsTensor(row, entry.label, one) ? "" : " (not in this file)"),
  ]);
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
