// plotly.js, in the page's colours. It is unpacked when the first chart is shown.
import { byId, h } from "./dom.js";
import { unpackText } from "./packing.js";

const CHART_CONFIG = {
  displayModeBar: false,
  doubleClick: false,
  showTips: false,
  showAxisDragHandles: false,
};

let plotlyLoaded;

function plotly() {
  plotlyLoaded ??= unpackText(byId("charts").textContent).then((source) => {
    document.head.append(h("script", source));
    return window.Plotly;
  });
  return plotlyLoaded;
}

export const colour = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** plotly reads tags and links in its labels, so all text from a dump goes through this. */
export const chartText = (text) =>
  text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

export const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

/**
 * A chart in `element`. Returns a function that draws a figure, which is itself a function from
 * the width to {traces, layout}, so that it can be drawn again at another width or in other colours.
 */
export function chart(element, events) {
  let figureAt, drawnWidth;
  const draw = async () => {
    if (!figureAt || !element.clientWidth) return;
    const library = await plotly();
    if (!element.clientWidth) return; // it was hidden in the meantime
    const isFirst = !element.on;
    const { traces, layout } = figureAt((drawnWidth = element.clientWidth));
    const axis = {
      gridcolor: colour("line"),
      linecolor: colour("line"),
      zeroline: false,
      automargin: true,
    };
    await library.react(
      element,
      traces,
      {
        width: drawnWidth,
        paper_bgcolor: "rgba(0,0,0,0)",
        plot_bgcolor: "rgba(0,0,0,0)",
        font: { color: colour("text"), family: getComputedStyle(element).fontFamily, size: 12 },
        hoverlabel: {
          bgcolor: colour("page"),
          bordercolor: colour("muted"),
          font: { color: colour("text") },
          align: "left",
        },
        hovermode: "closest",
        showlegend: false,
        margin: { l: 8, r: 12, t: 8, b: 8 },
        dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
        ...layout,
        xaxis: { ...axis, ...layout.xaxis },
        yaxis: { ...axis, ...layout.yaxis },
      },
      CHART_CONFIG,
    );
    if (isFirst) for (const [name, handler] of Object.entries(events)) element.on(name, handler);
  };
  new ResizeObserver(() => element.clientWidth !== drawnWidth && draw()).observe(element);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  return (figure) => {
    figureAt = figure;
    return draw();
  };
}

/** The range that a drag chose along an axis, rising; null if it left that axis alone. */
export function draggedRange(event, axis) {
  const ends = [0, 1].map((end) => event[`${axis}.range[${end}]`]);
  return ends[0] === undefined ? null : ends.sort((a, b) => a - b);
}
