// Boxes: a [start, stop) range for each axis of a tensor.

export const wholeBox = (shape) => shape.map((length) => [0, length]);

export const boxAt = (index) => index.map((at) => [at, at + 1]);

export const sizeOf = (box) => box.reduce((size, [start, stop]) => size * (stop - start), 1);

export const contains = (outer, inner) =>
  inner.every(([start, stop], axis) => outer[axis][0] <= start && stop <= outer[axis][1]);

export function rangeText([start, stop], length) {
  if (stop - start === length) return ":";
  return stop - start === 1 ? String(start) : `${start}:${stop}`;
}

export const sliceText = (box, shape) =>
  box.map((range, axis) => rangeText(range, shape[axis])).join(",");

/** "3", "2:8", "-4:" or ":", as in Python; null if that is nothing along an axis of this length. */
export function parseRange(text, length) {
  const found = /^\s*(-?\d+)?\s*(?:(:)\s*(-?\d+)?)?\s*$/.exec(text.replace("all", ":"));
  if (!found) return null;
  const [, first, colon, last] = found;
  const place = (word) => Number(word) + (Number(word) < 0 ? length : 0);
  if (first && !colon)
    return place(first) >= 0 && place(first) < length ? [place(first), place(first) + 1] : null;
  const range = [
    first ? Math.max(place(first), 0) : 0,
    last ? Math.min(place(last), length) : length,
  ];
  return range[0] < range[1] ? range : null;
}

export function parseSlice(text, shape) {
  const box = text.split(",").map((part, axis) => parseRange(part, shape[axis]));
  return box.length === shape.length && !box.includes(null) ? box : null;
}

/** "[1, -2]" or "1 2" as an index; null if it names no element. */
export function parseIndex(text, shape) {
  const words = text.split(/[\s,[\]()]+/).filter((word) => word);
  const box = words.every((word) => /^-?\d+$/.test(word))
    ? parseSlice(words.join(","), shape)
    : null;
  return words.length && box ? box.map(([start]) => start) : null;
}

function centred(at, side, length) {
  const start = Math.min(Math.max(at - Math.floor(side / 2), 0), length - side);
  return [start, start + side];
}

/** The box, moved along each axis that leaves the index out. */
export const movedTo = (box, index, shape) =>
  box.map(([start, stop], axis) =>
    start <= index[axis] && index[axis] < stop
      ? [start, stop]
      : centred(index[axis], stop - start, shape[axis]),
  );

/** The box, `factor` times as long along these axes, around an index. */
export const zoomed = (box, axes, factor, index, shape) =>
  box.map(([start, stop], axis) => {
    if (!axes.includes(axis)) return [start, stop];
    const side = Math.min(
      Math.max(Math.round((stop - start) * factor), Math.min(stop - start, 4)),
      shape[axis],
    );
    return centred(index[axis], side, shape[axis]);
  });
