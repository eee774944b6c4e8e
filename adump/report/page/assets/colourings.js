// What the colours of a tensor's map can stand for.
import { magnitude } from "./elements.js";
import { figure } from "./numbers.js";

const LOWEST_POWER = -3; // of error over bound; anything smaller has the same colour

/** By key: a title, and `paint(elements)`, which gives each one's `level` from 0 to 1.
 * Its `scale` names the theme's colours. */
export function colouringsOf(tensor) {
  const isComplex = tensor.dtype.startsWith("complex");
  const sides = tensor.hasExpected ? ["got", "expected"] : ["got"];
  const found = {};
  if (tensor.against)
    found.ratio = {
      title: tensor.hasExpected ? "error / bound" : "never written",
      paint: tensor.hasExpected ? paintRatio : paintPoison,
    };
  if (tensor.hasExpected)
    found.error = { title: "error", paint: paintValues((element) => element.error) };
  for (const side of sides) {
    const real = (name) => (element) =>
      isComplex ? magnitude(element[name]) : Number(element[name]);
    found[side] = {
      title: isComplex ? `magnitude of ${side}` : side,
      paint: paintValues(real(side), sides.map(real)),
      side,
    };
    if (isComplex) {
      const phase = (element) =>
        Math.atan2(element[side][1] ?? 0, element[side][0] ?? element[side]);
      found[`${side}Phase`] = {
        title: `phase of ${side}`,
        paint: paintValues(phase, [() => Math.PI, () => -Math.PI]),
        side,
      };
    }
  }
  return found;
}

/** Cool colours within the bound, and a jump to warm ones outside it. */
function paintRatio(elements) {
  const finite = elements.map(({ ratio }) => ratio).filter(Number.isFinite);
  const top = Math.max(Math.ceil(Math.log10(Math.max(1, ...finite))), 1);
  const level = ({ ratio, outside }) =>
    outside
      ? 0.52 + 0.48 * Math.min(Math.max(Math.log10(ratio), 0) / top, 1)
      : 0.48 * Math.min(Math.max(1 - Math.log10(ratio) / LOWEST_POWER, 0), 1);
  return {
    level,
    value: ({ ratio }) => ratio,
    scale: [
      [0, "map-zero"],
      [0.5, "map-within"],
      [0.5, "map-outside"],
      [1, "map-worst"],
    ],
    marks: ["0", "bound", figure(10 ** top)],
  };
}

const paintPoison = () => ({
  ...paintRatio([]),
  value: ({ got }) => (Array.isArray(got) ? magnitude(got) : Number(got)),
  marks: ["written", "never written"],
});

/** `alike` are the values that share the scale, so that got and expected can be held together. */
function paintValues(value, alike = [value]) {
  return (elements) => {
    const finite = alike.flatMap((one) => elements.map(one)).filter(Number.isFinite);
    const top = finite.reduce((largest, one) => Math.max(largest, Math.abs(one)), 0) || 1;
    const isSigned = finite.some((one) => one < 0);
    const share = (element) => Math.min(Math.max(value(element) / top, -1), 1);
    const [low, zero, high] = ["map-negative", "map-zero", "map-positive"];
    return {
      value,
      level: (element) => (isSigned ? (share(element) + 1) / 2 : share(element)),
      scale: isSigned
        ? [
            [0, low],
            [0.5, zero],
            [1, high],
          ]
        : [
            [0, zero],
            [1, high],
          ],
      marks: (isSigned ? [-top, 0, top] : [0, top]).map((mark) => figure(mark)),
    };
  };
}

/** "#ff8000" as red, green and blue from 0 to 1. */
export const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16) / 255);

export function shadeAt(scale, level) {
  const next = Math.max(
    scale.findIndex(([place]) => place >= level),
    1,
  );
  const [[start, low], [end, high]] = scale.slice(next - 1);
  const share = (level - start) / (end - start);
  return channels(low).map((from, at) => from + share * (channels(high)[at] - from));
}

/** By WCAG's luminance. At 0.179, black and white both have a contrast of 4.58. */
export function inkOn(shade) {
  const [red, green, blue] = shade.map((value) => ((value + 0.055) / 1.055) ** 2.4);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 ? "black" : "white";
}
