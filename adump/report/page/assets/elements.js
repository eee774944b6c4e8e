// Some elements of a tensor, each with its index, and the grid of cells that they fall into.
import { summed, unpackNumbers } from "./packing.js";

export class Elements {
  /** From `packed_elements` in tensors.py, and the tensor's description. */
  static async unpack(packed, about) {
    const entries = Object.entries(packed).map(async ([name, column]) => [
      name,
      await unpackNumbers(column),
    ]);
    return new Elements(Object.fromEntries(await Promise.all(entries)), about);
  }

  constructor(columns, { shape, exact, grid }) {
    Object.assign(this, { shape, exact, grid });
    const value = (name, at) =>
      columns[`${name}Imaginary`]
        ? [columns[name][at], columns[`${name}Imaginary`][at]]
        : columns[name]?.[at];
    this.all = Array.from(summed(columns.index), (flat, at) => {
      const [got, outside] = [value("got", at), Boolean(columns.outside[at])];
      const [error, bound] = [columns.error?.[at], columns.bound?.[at]];
      const quotient = error / bound;
      const ratio = Number.isNaN(quotient) ? (outside ? Infinity : 0) : quotient;
      const isExpectedMask = got === -Infinity && error !== undefined && !outside;
      const size = error === undefined ? magnitude(got) : exact ? error : ratio;
      return {
        flat,
        index: this.indexOf(flat),
        got,
        expected: value("expected", at),
        error,
        bound,
        ratio,
        outside,
        oddness: isExpectedMask ? 0 : oddnessOf(got),
        size,
      };
    });
  }

  indexOf(flat) {
    const index = [];
    for (const length of this.shape.toReversed()) {
      index.unshift(flat % length);
      flat = Math.floor(flat / length);
    }
    return index;
  }

  within(box) {
    return this.all.filter(({ index }) =>
      box.every(([start, stop], axis) => start <= index[axis] && index[axis] < stop),
    );
  }

  /** The worst element of each cell, row by row, with the cells' edges. They are those of cells.py. */
  cells(box, plane) {
    const [down, across] = plane.map((axis, at) => {
      const [start, stop] = axis === null ? [0, 1] : box[axis];
      const step = Math.ceil((stop - start) / this.grid[at]);
      const count = Math.ceil((stop - start) / step);
      const edges = Array.from(
        { length: count + 1 },
        (_, cell) => Math.min(start + cell * step, stop) - 0.5,
      );
      return {
        step,
        count,
        edges,
        cellOf: (index) => (axis === null ? 0 : Math.floor((index[axis] - start) / step)),
      };
    });
    const rows = Array.from({ length: down.count }, () => Array(across.count).fill(null));
    for (const element of this.within(box)) {
      const [row, column] = [rows[down.cellOf(element.index)], across.cellOf(element.index)];
      if (!row[column] || worstFirst(element, row[column]) < 0) row[column] = element;
    }
    return { rows, down, across };
  }
}

/** 0 for a finite value, and then rising: -inf, any other infinity, NaN. As in cells.py. */
export function oddnessOf(value) {
  const parts = [value].flat().filter((part) => typeof part === "number");
  if (parts.every(Number.isFinite)) return 0;
  return parts.some(Number.isNaN) ? 3 : value === -Infinity ? 1 : 2;
}

export const magnitude = (value) =>
  Array.isArray(value) ? Math.hypot(...value) : Math.abs(Number(value));

export const worstFirst = (a, b) =>
  b.outside - a.outside || b.oddness - a.oddness || b.size - a.size || a.flat - b.flat;
