// One element in words and figures.
import { exactly, figure } from "./numbers.js";

export const indexText = (index) => `[${index.join(", ")}]`;

/** Labels and texts. Got and expected are exact. */
export function elementFields(element, tensor) {
  const got = ["got", exactly(element.got, tensor.dtype)];
  if (!tensor.hasExpected) return [got];
  return [
    got,
    ["expected", exactly(element.expected, tensor.expectedDtype)],
    ["error", figure(element.error)],
    ["bound", figure(element.bound)],
    ["error / bound", figure(element.ratio)],
  ];
}

/** Empty where nothing judges the element. */
export function standing(element, tensor) {
  if (!tensor.against) return "";
  if (!tensor.hasExpected) return element.outside ? "never written" : "written";
  return element.outside ? "outside the bound" : "within the bound";
}
