// A slice of a tensor as a map of cells, and its legend.
import { chartText, colour, shortened } from "./charts.js";
import { channels, inkOn, shadeAt } from "./colourings.js";
import { h } from "./dom.js";
import { oddnessOf } from "./elements.js";
import { figure } from "./numbers.js";
import { elementFields, indexText, standing } from "./readout.js";

const ROOM_FOR_A_NUMBER = [64, 20]; // pixels

/** What is not finite stands off the scale: by its colour, what it means in this tensor. */
const oddWords = ({ hasExpected }) =>
  hasExpected
    ? {
        nonfinite: "wrong NaN or infinity",
        "map-agreed": "NaN or +inf, as expected",
        "map-mask": "-inf, as expected",
      }
    : { nonfinite: "NaN or +inf", "map-mask": "-inf" };

/** Null for a finite value, which has its place on the scale. */
function oddColourOf(element, { hasExpected }, { side = "got" }) {
  if (!oddnessOf(element[side])) return null;
  if (element.outside) return "nonfinite";
  return element[side] === -Infinity ? "map-mask" : hasExpected ? "map-agreed" : "nonfinite";
}

function oddColoursIn({ tensor, cells, colouring }) {
  const colours = cells.rows.flat().map((one) => one && oddColourOf(one, tensor, colouring));
  return Object.keys(oddWords(tensor)).filter((name) => colours.includes(name));
}

/** `view` has the `tensor`, `plane`, `cells`, `colouring` and the `chosen` index. */
export function mapFigure({ tensor, plane, cells, colouring, chosen }, width) {
  const { rows, down, across } = cells;
  const named = colouring.paint(rows.flat().filter((element) => element));
  const paint = { ...named, scale: named.scale.map(([place, name]) => [place, colour(name)]) };
  const each = (get) => rows.map((row) => row.map((element) => element && get(element)));
  const oddColour = (element) => oddColourOf(element, tensor, colouring);
  const height = Math.min(Math.max(down.count * 28, 70), 330);
  const hasRoom =
    (width - 70) / across.count >= ROOM_FOR_A_NUMBER[0] &&
    height / down.count >= ROOM_FOR_A_NUMBER[1];
  const layer = {
    type: "heatmap",
    x: across.edges,
    y: down.edges,
    zmin: 0,
    zmax: 1,
    showscale: false,
    hoverongaps: false,
  };
  const gap = across.count <= 32 && down.count <= 32 ? 1 : 0;
  const texts = {
    hovertext: each((element) => tooltip(element, tensor)),
    hoverinfo: "text",
    xgap: gap,
    ygap: gap,
  };
  const traces = [
    {
      ...layer,
      ...texts,
      z: each((element) => (oddColour(element) ? null : paint.level(element))),
      colorscale: paint.scale,
    },
  ];
  for (const name of oddColoursIn({ tensor, cells, colouring })) {
    const colorscale = [0, 1].map((end) => [end, colour(name)]);
    traces.push({
      ...layer,
      ...texts,
      z: each((element) => (oddColour(element) === name ? 1 : null)),
      colorscale,
    });
  }
  if (hasRoom) traces.push(cellNumbers(cells, paint, oddColour, colouring.side));
  const axis = (number, { edges }, room) => ({
    title: {
      text: number === null ? "" : chartText(shortened(tensor.axes[number], 30)),
      standoff: 6,
    },
    tickformat: "d",
    showgrid: false,
    ticks: "outside",
    ...(edges.at(-1) - edges[0] <= room ? { tick0: 0, dtick: 1 } : { nticks: Math.max(room, 2) }),
  });
  const layout = {
    height: height + 56,
    plot_bgcolor: colour("map-missing"),
    xaxis: {
      ...axis(plane[1], across, Math.floor(width / 80)),
      range: [across.edges[0], across.edges.at(-1)],
    },
    yaxis: {
      ...axis(plane[0], down, Math.floor(height / 28)),
      range: [down.edges.at(-1), down.edges[0]],
      visible: plane[0] !== null,
      fixedrange: plane[0] === null,
    },
    shapes: chosen ? marker(cells, chosen) : [],
  };
  return { traces, layout };
}

/** Each cell's figure, in black or white: whichever stands out more from its colour. */
function cellNumbers({ rows, down, across }, paint, oddColour, side = "got") {
  const middle = ({ edges }, at) => (edges[at] + edges[at + 1]) / 2;
  const places = rows
    .flatMap((row, y) => row.map((element, x) => ({ element, x, y })))
    .filter(({ element }) => element);
  const text = (element) =>
    figure(
      oddColour(element)
        ? [element[side]].flat().find((part) => !Number.isFinite(part))
        : paint.value(element),
    );
  const shade = (element) =>
    oddColour(element)
      ? channels(colour(oddColour(element)))
      : shadeAt(paint.scale, paint.level(element));
  return {
    type: "scatter",
    mode: "text",
    hoverinfo: "skip",
    x: places.map(({ x }) => middle(across, x)),
    y: places.map(({ y }) => middle(down, y)),
    text: places.map(({ element }) => text(element)),
    textfont: { color: places.map(({ element }) => inkOn(shade(element))) },
  };
}

/** A frame around the chosen element's cell, or a ring where the cells are too small for that. */
function marker({ down, across }, index) {
  const [row, column] = [down.cellOf(index), across.cellOf(index)];
  const [x0, x1, y0, y1] = [
    across.edges[column],
    across.edges[column + 1],
    down.edges[row],
    down.edges[row + 1],
  ];
  const ring = {
    type: "circle",
    xsizemode: "pixel",
    ysizemode: "pixel",
    xanchor: (x0 + x1) / 2,
    yanchor: (y0 + y1) / 2,
  };
  const shape =
    across.count > 32 || down.count > 32
      ? { ...ring, x0: -9, x1: 9, y0: -9, y1: 9 }
      : { type: "rect", x0, x1, y0, y1 };
  return [
    ["page", 5],
    ["text", 2],
  ].map(([name, width]) => ({ ...shape, line: { color: colour(name), width } }));
}

function tooltip(element, tensor) {
  const lines = elementFields(element, tensor, true).map((field) => field.join(" "));
  return [`${indexText(element.index)} ${standing(element, tensor)}`, ...lines].join("<br>");
}

export function mapLegend(view, isComplete) {
  const { tensor, cells, colouring } = view;
  const elements = cells.rows.flat().filter((element) => element);
  const { scale, marks } = colouring.paint(elements);
  const stops = scale.map(([place, name]) => `var(--${name}) ${100 * place}%`).join(", ");
  const swatch = (name, text) =>
    h("span.key", h("i", { style: `background: var(--${name})` }), text);
  return [
    h(
      "span.scale",
      h("i", { style: `background: linear-gradient(to right, ${stops})` }),
      h(
        "span",
        marks.map((mark) => h("span", mark)),
      ),
    ),
    oddColoursIn(view).map((name) => swatch(name, oddWords(tensor)[name])),
    !isComplete && swatch("map-missing", "not in this file"),
  ];
}
