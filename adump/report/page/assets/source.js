// Where details and values come from: the server, or the excerpts in the offline file.
import { Elements } from "./elements.js";
import { unpackJson } from "./packing.js";
import { page } from "./run.js";
import { contains, sizeOf, wholeBox } from "./slices.js";

const LARGEST_AT_FIRST = 2 ** 25; // elements that the server reads before the reader asks for more

export async function ask(name, query) {
  const token = new URLSearchParams(location.search).get("token");
  const response = await fetch(`${name}?${new URLSearchParams({ ...query, token })}`).catch(() => {
    throw new Error(
      "The server has stopped. Run `adump view` again, and open the address that it prints.",
    );
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** An operator's details; null if the file does not hold them. */
export async function detailsOf(row) {
  if (page.served) return ask("details", { row });
  const { chunks, rowsPerChunk } = page.details;
  const chunk = chunks[Math.floor(row / rowsPerChunk)];
  return chunk ? (await unpackJson(chunk))[row % rowsPerChunk] : null;
}

/** What the file holds values of, for an operator whose details it lacks. */
export function heldTensors(row) {
  const found = new Map();
  for (const [key, { dtype, shape }] of Object.entries(page.values ?? {})) {
    const [, owner, label, against] = /^(\d+)\|(.*)\|(\w*)$/s.exec(key);
    if (Number(owner) !== row) continue;
    const signature = dtype && `${dtype} [${shape.join(", ")}]`;
    if (!found.has(label)) found.set(label, { label, signature, against: [] });
    if (against) found.get(label).against.push(against);
  }
  return [...found.values()];
}

export const holdsTensor = (row, label, against) =>
  page.served || `${row}|${label}|${against}` in page.values;

/**
 * A tensor's description, with `read(box, plane)`. That gives `elements`, which take in the worst
 * of each cell if it is `complete`. Null if the file does not hold the tensor.
 */
export async function tensorOf(row, label, against) {
  if (page.served) return servedTensor({ row, label, against });
  const held = page.values[`${row}|${label}|${against}`];
  if (!held) return null;
  if (held.error) throw new Error(held.error);
  const elements = await Elements.unpack(held.elements, held);
  const whole = wholeBox(held.shape);
  const hasPlane = (plane) => held.planes.some((other) => String(other) === String(plane));
  const read = async (box, plane) => ({
    elements,
    complete: contains(held.window, box) || (contains(box, whole) && hasPlane(plane)),
  });
  return { ...held, read, start: held.planes.length ? whole : held.window };
}

async function servedTensor(query) {
  const about = await ask("tensor", query);
  const read = async (box, [down, across]) => {
    const part = { box: box.map((side) => side.join(":")).join(","), down: down ?? "", across };
    return {
      elements: await Elements.unpack(await ask("elements", { ...query, ...part }), about),
      complete: true,
    };
  };
  return { ...about, read, start: firstBox(about) };
}

/** The whole tensor, or of a huge one the rows around its worst element, which lie together. */
function firstBox({ shape, worst }) {
  const box = wholeBox(shape);
  shape.forEach((length, axis) => {
    const side = Math.max(
      Math.min(Math.floor((LARGEST_AT_FIRST * length) / sizeOf(box)), length),
      1,
    );
    const start = Math.min(Math.max((worst?.[axis] ?? 0) - Math.floor(side / 2), 0), length - side);
    box[axis] = [start, start + side];
  });
  return box;
}
