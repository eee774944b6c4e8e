// What stands under a tensor's map: the chosen element, the worst ones, and what the file lacks.
import { button, command, grid, h, notice, prose } from "./dom.js";
import { worstFirst } from "./elements.js";
import { count, plural } from "./numbers.js";
import { elementFields, indexText, standing } from "./readout.js";
import { page } from "./run.js";
import { contains, sizeOf, sliceText, wholeBox } from "./slices.js";
import { choose, indexBox, showBox } from "./tensor-controls.js";

const WORST_LISTED = 8;

export const restNotice = (text) =>
  notice(h("p", `${text} For every value, run:`), command(page.commands.view));

export function missingNotice(entry, error) {
  if ("noData" in entry)
    return notice(prose(`The dump holds no values of ${entry.label}. ${entry.noData}`));
  if (error) return notice(prose(error.message));
  const spent = page.valuesBudget ? `, and those filled its ${page.valuesBudget / 1e6} MB` : "";
  return restNotice(
    `This file does not hold ${entry.label}. It keeps values around the faults, the first NaN and the final outputs${spent}.`,
  );
}

/** What a cell stands for, and what the offline file lacks of this slice. */
export function coverage(view) {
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

export function elementPart(view) {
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

export function worstPart(view) {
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
