// The controls that choose a tensor's axes, its slice and one element.
import { go } from "./address.js";
import { button, h, labelled, menu } from "./dom.js";
import { count } from "./numbers.js";
import { indexText } from "./readout.js";
import {
  contains,
  movedTo,
  parseIndex,
  parseRange,
  rangeText,
  sliceText,
  wholeBox,
  zoomed,
} from "./slices.js";

const ZOOM = 4;
const ARROWS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [1, -1], ArrowRight: [1, 1] };

export const showBox = ({ tensor }, box) => go({ slice: sliceText(box, tensor.shape) });

/** Choose an element, and move the slice if it lies outside. */
export function choose({ tensor, box }, index, options) {
  const moved = movedTo(box, index, tensor.shape);
  go(
    {
      at: index.join(","),
      ...(!contains(box, moved) && { slice: sliceText(moved, tensor.shape) }),
    },
    options,
  );
}

function zoom(view, factor) {
  const { tensor, box, plane, chosen } = view;
  const centre = chosen ?? box.map(([start, stop]) => Math.floor((start + stop) / 2));
  showBox(view, zoomed(box, plane, factor, centre, tensor.shape));
}

/** The arrow keys move to the next element, and + and - zoom. */
export function onMapKey(view, event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const [side, step] = ARROWS[event.key] ?? [];
  const axis = view.plane[side] ?? null;
  if (axis !== null && view.chosen) {
    const at = Math.min(Math.max(view.chosen[axis] + step, 0), view.tensor.shape[axis] - 1);
    choose(view, view.chosen.with(axis, at), { replace: true });
  } else if ("+=-".includes(event.key)) zoom(view, event.key === "-" ? ZOOM : 1 / ZOOM);
  else return;
  event.preventDefault();
}

export function zoomButtons(view) {
  const { tensor, box, plane } = view;
  const whole = wholeBox(tensor.shape);
  const sides = plane
    .filter((axis) => axis !== null)
    .map((axis) => [box[axis][1] - box[axis][0], tensor.shape[axis]]);
  return [
    button(
      "zoom-in",
      "Zoom in",
      () => zoom(view, 1 / ZOOM),
      sides.every(([side]) => side <= ZOOM),
    ),
    button(
      "zoom-out",
      "Zoom out",
      () => zoom(view, ZOOM),
      sides.every(([side, length]) => side === length),
    ),
    button("zoom-whole", "Whole tensor", () => showBox(view, whole), contains(box, whole)),
  ];
}

export function axisMenus({ tensor, plane }) {
  if (plane[0] === null) return null;
  const axes = tensor.axes.map((name, axis) => [axis, name]);
  const axisMenu = (title, side) => {
    const onChoice = (value) => {
      const axis = Number(value);
      go({
        axes: (axis === plane[1 - side] ? plane.toReversed() : plane.with(side, axis)).join(","),
      });
    };
    return labelled(title, menu(`axis-${title.toLowerCase()}`, axes, plane[side], onChoice));
  };
  return [axisMenu("Down", 0), axisMenu("Across", 1)];
}

/** A box that takes text on Enter or on leaving it. `apply` returns what is wrong with the text. */
function checkedBox(attributes, apply) {
  const onchange = () => {
    input.setCustomValidity(apply(input.value) ?? "");
    input.setAttribute("aria-invalid", !input.checkValidity());
    problem.textContent = input.validationMessage;
  };
  const oninput = () => input.setCustomValidity("");
  const problem = h("span.problem", { role: "alert" });
  const input = h("input", {
    autocomplete: "off",
    spellcheck: "false",
    onchange,
    oninput,
    ...attributes,
  });
  return [input, problem];
}

/** One for each axis that has a choice. The up and down keys step through that axis. */
export function sliceBoxes(view) {
  const { tensor, box } = view;
  return tensor.shape.map((length, axis) => {
    const show = (range, options) =>
      go({ slice: sliceText(box.with(axis, range), tensor.shape) }, options);
    const apply = (text) => {
      const range = parseRange(text, length);
      return range
        ? show(range)
        : `Give an index below ${length}, a range such as 0:${Math.min(length, 8)}, or : for all.`;
    };
    const onkeydown = (event) => {
      const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
      if (!step) return;
      const [start, stop] = box[axis];
      const at = stop - start === 1 ? Math.min(Math.max(start + step, 0), length - 1) : start;
      event.preventDefault();
      show([at, at + 1], { replace: true });
    };
    const value = rangeText(box[axis], length).replace(/^:$/, "");
    const attributes = {
      id: `slice-${axis}`,
      class: "range",
      value,
      placeholder: "all",
      onkeydown,
    };
    return (
      length > 1 &&
      labelled(`${tensor.axes[axis]} (${count(length)})`, checkedBox(attributes, apply))
    );
  });
}

export function indexBox(view) {
  const { shape } = view.tensor;
  const apply = (text) => {
    const index = parseIndex(text, shape);
    return index
      ? choose(view, index)
      : `Give an index from ${indexText(shape.map(() => 0))} to ${indexText(shape.map((length) => length - 1))}.`;
  };
  return labelled(
    "Element",
    checkedBox(
      {
        id: "element-index",
        size: Math.max(shape.join(", ").length, 8),
        value: view.chosen?.join(", ") ?? "",
      },
      apply,
    ),
  );
}
