// The chart of error through the run. It shows what the filter lets through.
import { go, state, watch } from "./address.js";
import { chart, chartText, colour, draggedRange, shortened } from "./charts.js";
import { byId, fill, h, labelled, menu } from "./dom.js";
import { figure, INFINITE } from "./numbers.js";
import { opening } from "./op-links.js";
import { isIdle, measuredAgainst, numberOf, ops, page } from "./run.js";
import { FIGURES, FILTER_KEYS, filteredRows } from "./selection.js";
import { runTicks } from "./ticks.js";

const MOST_POINTS = 1000; // of one verdict; beyond that, the worst stands for its neighbours
const TICK_SPACING = 26; // pixels
const LETTER_WIDTH = 7; // pixels, about
const SYMBOLS = {
  failed: "square",
  fault: "x",
  unmatched: "diamond",
  inherited: "triangle-up",
  unchecked: "circle-open",
  match: "circle",
  nonfinite: "star",
};

/** A match that holds NaN is drawn apart from the others. */
const kindOf = (row) =>
  ops.verdict[row] === "match" && ops.holdsNan[row] ? "nonfinite" : ops.verdict[row];
export function startErrorChart() {
  const head = h("div.controls");
  const canvas = h("div.chart", { id: "error-chart", role: "img" });
  fill(byId("errors"), head, canvas);
  let rows = [];
  const draw = chart(canvas, {
    plotly_click: ({ points }) => go(opening(points[0].customdata)),
    plotly_doubleclick: () => go({ index: null, page: null }),
    plotly_relayout: (event) => narrowTo(rows, draggedRange(event, "xaxis")),
  });
  watch([...FILTER_KEYS, "chart"], () => {
    const key = Object.hasOwn(FIGURES, state.chart) ? state.chart : "ratio";
    const filtered = filteredRows();
    const working = filtered.filter((row) => !isIdle(row));
    rows = working.length ? working : filtered;
    canvas.hidden = !rows.length;
    canvas.setAttribute(
      "aria-label",
      `${FIGURES[key]} of each operator; the table below has the same figures`,
    );
    const figures = menu("chart-figure", Object.entries(FIGURES), key, (chart) => go({ chart }));
    fill(
      head,
      labelled("Through the run", figures),
      h("span.push.muted", "Click a point to open it. Drag to narrow the filter."),
    );
    draw((width) => errorFigure(rows, key, width));
  });
}

function narrowTo(rows, range) {
  if (!range) return;
  const inside = rows.slice(Math.max(Math.round(range[0]), 0), Math.round(range[1]) + 1);
  const indices = inside.map((row) => ops.index[row]).filter((index) => index !== null);
  if (indices.length) go({ index: `${indices[0]}-${indices.at(-1)}`, page: null });
}

/** Powers of ten, with a line of their own for exact results, infinite errors and no figure. */
function errorScale(rows, key) {
  const values = ops[key];
  let [low, high] = key === "ratio" ? [-1, 1] : [Infinity, -Infinity];
  for (const row of rows) {
    if (!values[row] || values[row] >= INFINITE) continue;
    low = Math.min(low, Math.floor(Math.log10(values[row])));
    high = Math.max(high, Math.ceil(Math.log10(values[row])));
  }
  [low, high] =
    low > high ? [-1, 0] : [Math.max(low, -16), Math.min(Math.max(high, low + 1, -15), 16)];
  const step = Math.ceil((high - low) / 5);
  const rim = Math.max((high - low) / 5, 0.4);
  const ticks = new Map();
  for (let power = Math.ceil(low / step) * step; power <= high; power += step) {
    ticks.set(power, power === 0 && key === "ratio" ? "bound" : figure(10 ** power));
  }
  const edge = (place, word) => (ticks.set(place, word), place);
  const height = (row) => {
    // Something went wrong that has no size, such as an exception. It belongs at the top.
    if (values[row] === null && /fa(ult|iled)/.test(ops.verdict[row]))
      return edge(high + rim, "unbounded");
    if (values[row] === null) return edge(low - 2 * rim, "no figure");
    if (values[row] >= INFINITE) return edge(high + rim, "unbounded");
    return values[row]
      ? Math.min(Math.max(Math.log10(values[row]), low), high)
      : edge(low - rim, "zero");
  };
  const heights = rows.map(height);
  const places = [low, high, ...ticks.keys()];
  return { heights, ticks, range: [Math.min(...places) - rim / 2, Math.max(...places) + rim / 2] };
}

function errorFigure(rows, key, width) {
  const { heights, ticks, range } = errorScale(rows, key);
  const worst = Object.fromEntries(Object.keys(SYMBOLS).map((verdict) => [verdict, new Map()]));
  const firstNonfinite = page.answer.nonfinite.filter(({ row }) => rows.includes(row));
  rows.forEach((row, at) => {
    const [buckets, bucket] = [worst[kindOf(row)], Math.floor((at * MOST_POINTS) / rows.length)];
    if (!buckets.has(bucket) || heights[at] > heights[buckets.get(bucket)]) buckets.set(bucket, at);
  });
  const trace = (verdict) => {
    const places = [...worst[verdict].values()];
    const size = /fa(ult|iled)/.test(verdict) ? 12 : rows.length > width / 6 ? 5 : 8;
    return {
      type: "scatter",
      mode: "markers",
      name: verdict === "nonfinite" ? "match, with NaN" : verdict,
      x: places,
      y: places.map((at) => heights[at]),
      customdata: places.map((at) => rows[at]),
      text: places.map((at) => pointText(rows[at], key, width)),
      hoverinfo: "text",
      marker: { color: colour(verdict), symbol: SYMBOLS[verdict], size },
    };
  };
  const { names, parts } = runTicks(rows, Math.max(Math.floor((width - 90) / TICK_SPACING), 2));
  const dashes = (name) => ({
    type: "line",
    line: { color: colour(name), width: 1, dash: "dash" },
  });
  const margin = Math.max(rows.length / 60, 0.5);
  const titles = partTitles(parts, rows.length, width - 90);
  const headroom = titles.length ? (range[1] - range[0]) / 12 : 0;
  const layout = {
    height: 350,
    margin: { l: 80, r: 12, t: 8, b: 8 },
    showlegend: true,
    legend: {
      orientation: "h",
      x: 0,
      y: 1,
      yanchor: "bottom",
      traceorder: "reversed",
      itemclick: false,
      itemdoubleclick: false,
    },
    xaxis: {
      range: [-margin, rows.length - 1 + margin],
      tickvals: [...names.keys()],
      ticktext: [...names.values()].map((name) => chartText(shortened(name, 22))),
      tickangle: -40,
      ticklabeloverflow: "allow",
    },
    yaxis: { range: [range[0], range[1] + headroom], tickvals: [...ticks.keys()], ticktext: [...ticks.values()], fixedrange: true },
    shapes: [
      ...parts
        .filter(({ at }) => at > 0)
        .map(({ at }) => ({
          type: "line",
          name: "boundary",
          line: { color: colour("edge"), width: 1.5 },
          yref: "paper",
          x0: at - 0.5,
          x1: at - 0.5,
          y0: 0,
          y1: 1,
        })),
      ...(key === "ratio"
        ? [{ ...dashes("muted"), xref: "paper", x0: 0, x1: 1, y0: 0, y1: 0 }]
        : []),
      ...firstNonfinite.map(({ row }) => ({
        ...dashes("nonfinite"),
        yref: "paper",
        x0: rows.indexOf(row),
        x1: rows.indexOf(row),
        y0: 0,
        y1: 1,
      })),
    ],
    annotations: [
      ...titles.map(({ name, at }) => chartLabel(name, at - 0.5, 0)),
      ...firstNonfinite.map(({ row, kind }, line) =>
        chartLabel(`first ${kind}`, rows.indexOf(row), line + (titles.length > 0)),
      ),
    ],
  };
  return {
    traces: Object.keys(SYMBOLS)
      .toReversed()
      .filter((verdict) => worst[verdict].size)
      .map(trace),
    layout,
  };
}

/** The parts whose names have room before the next name, and before the chart ends. */
function partTitles(parts, count, width) {
  let free = 0;
  return parts.filter(({ name, at }) => {
    const end = at + ((name.length + 1) * LETTER_WIDTH * count) / width;
    if (!name || at < free || end > count) return false;
    free = end;
    return true;
  });
}

const chartLabel = (text, x, line) => ({
  text,
  x,
  y: 1 - line / 10,
  yref: "paper",
  xanchor: "left",
  yanchor: "top",
  showarrow: false,
});

function pointText(row, key, width) {
  const against = ops.against[row] && ` against ${measuredAgainst(row)}`;
  const lines = [
    `${numberOf(row)}: ${ops.verdict[row]}`,
    shortened(ops.name[row], Math.floor(width / 10)),
    ops[key][row] !== null &&
      `${FIGURES[key]} ${figure(ops[key][row])}${width > 600 ? against : ""}`,
  ];
  return lines
    .filter((line) => line)
    .map(chartText)
    .join("<br>");
}
