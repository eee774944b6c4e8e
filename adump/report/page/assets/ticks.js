// The names along the chart of errors.
import { ops } from "./run.js";
import { stepsOf } from "./tree.js";

/** Each path's steps, less those that all the paths begin with. */
function ownSteps(paths, keep) {
  const steps = paths.map(stepsOf);
  const isShared = (at) =>
    steps.every((path) => at < path.length - keep && path[at] === steps[0][at]);
  let shared = 0;
  while (paths.length && isShared(shared)) shared++;
  return new Map(paths.map((path, at) => [path, steps[at].slice(shared)]));
}

const joinSteps = (steps) => steps.join("").replace(/^[./]+/, "");

const isNumbered = (name) => /(^|[./])\d+$/.test(name);

/** Stretches of operators in one layer: the first numbered part of their module's path. */
function layerStretches(rows) {
  const steps = ownSteps([...new Set(rows.map((row) => ops.module[row]))], 0);
  const stretches = [];
  rows.forEach((row, at) => {
    const own = steps.get(ops.module[row]);
    const name = joinSteps(own.some(isNumbered) ? [own.find(isNumbered)] : own.slice(0, 2));
    if (!name || name === stretches.at(-1)?.name) return;
    // A module that the layers share interrupts each of them, and is no stretch of its own.
    if (name === stretches.at(-2)?.name) stretches.pop();
    else stretches.push({ name, at });
  });
  return stretches;
}

/** At most `most` names, by place: of the operators if all fit, or else of the layers. */
export function layerTicks(rows, most) {
  const spacing = rows.length / most;
  const stretches = spacing > 1 ? layerStretches(rows) : [];
  if (stretches.length < 2) {
    const places = rows.map((_, at) => at).filter((at) => at % Math.ceil(spacing) === 0);
    const steps = ownSteps(
      places.map((at) => ops.name[rows[at]]),
      2,
    );
    return new Map(places.map((at) => [at, joinSteps(steps.get(ops.name[rows[at]]))]));
  }
  const kept = [];
  for (const stretch of stretches) {
    const last = kept.at(-1);
    if (!last || stretch.at - last.at >= spacing) kept.push(stretch);
    else if (isNumbered(stretch.name) && !isNumbered(last.name)) kept.splice(-1, 1, stretch);
  }
  return new Map(kept.map(({ name, at }) => [at, name]));
}
