// Numbers as text.

export const INFINITE = 1e308; // how the table, which is JSON, holds infinity

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** A size, such as an error, in a few digits. Empty where there is none. */
export function figure(value, digits = 3) {
  if (value === null || value === undefined) return "";
  if (Number.isNaN(value)) return "NaN";
  if (Math.abs(value) >= INFINITE) return value > 0 ? "inf" : "-inf";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 10 ** (digits + 1))
    ? rounded.toExponential()
    : String(rounded);
}

/** A cosine from its distance to 1. Only a true 1 reads as 1. */
export function cosine(gap) {
  if (gap === null) return "";
  if (gap === 0) return "1";
  return gap < 1e-6 ? ">0.999999" : (1 - gap).toFixed(gap < 1e-3 ? 6 : 4);
}

/** An element's value, in the fewest digits that tell it from every other of its type, or in `most`. */
export function exactly(value, dtype, most) {
  if (Array.isArray(value)) {
    const [real, imaginary] = value.map((part) => exactly(part, dtype, most));
    return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
  }
  if (typeof value === "bigint")
    return dtype === "bool" ? (value ? "True" : "False") : String(value);
  if (!Number.isFinite(value)) return figure(value);
  if (Object.is(value, -0)) return "-0";
  if (most) return String(Number(value.toPrecision(most)));
  if (!/float64|complex128/.test(dtype) && Math.fround(value) === value) {
    for (let digits = 1; digits <= 9; digits++) {
      const short = Number(value.toPrecision(digits));
      if (Math.fround(short) === value) return String(short);
    }
  }
  return String(value);
}
