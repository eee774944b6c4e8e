// One element in words and figures.
import { exactly, figure } from "./numbers.js";

const BRIEF_DIGITS = 6;

export const indexText = (index) => `[${index.join(", ")}]`;

/** Labels and texts. Got and expected are exact, or if `isBrief` have just enough digits to differ. */
export function elementFields(element, tensor, isBrief = false) {
  const texts = (digits) => [
    exactly(element.got, tensor.dtype, digits),
    tensor.hasExpected && exactly(element.expected, tensor.expectedDtype, digits),
  ];
  const brief = isBrief && texts(BRIEF_DIGITS);
  const [got, expected] = brief && (brief[0] !== brief[1] || !element.error) ? brief : texts();
  if (!tensor.hasExpected) return [["got", got]];
  return [
    ["got", got],
    ["expected", expected],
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
