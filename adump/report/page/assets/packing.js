// Undoes packing.py.

const ARRAY_OF_KIND = { f: Float64Array, i: BigInt64Array, u: BigUint64Array };

function unpacked(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip")));
}

export const unpackText = (text) => unpacked(text).text();

export const unpackJson = (text) => unpacked(text).json();

export async function unpackNumbers({ kind, data }) {
  const planes = new Uint8Array(await unpacked(data).arrayBuffer());
  const bytes = new Uint8Array(planes.length);
  const length = planes.length / 8;
  for (let byte = 0; byte < 8; byte++) {
    for (let at = 0; at < length; at++) bytes[8 * at + byte] = planes[byte * length + at];
  }
  return new ARRAY_OF_KIND[kind](bytes.buffer);
}

/** Numbers from the steps between them. */
export function summed(steps) {
  let sum = 0;
  return steps.map((step) => (sum += step));
}
