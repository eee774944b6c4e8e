// The names along the chart of errors.
import { ops, stepsOf } from "./run.js";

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

const firstOfEachRun = (stretches) =>
  stretches.filter(({ name }, at) => name !== stretches[at - 1]?.name);

/** Stretches of operators in one layer: the first numbered part of their module's path. */
function layerStretches(rows) {
  const steps = ownSteps([...new Set(rows.map((row) => ops.module[row]))], 0);
  const layerOf = new Map(
    [...steps].map(([path, own]) => [
      path,
      joinSteps(own.some(isNumbered) ? [own.find(isNumbered)] : own.slice(0, 2)),
    ]),
  );
  const named = rows.map((row, at) => ({ name: layerOf.get(ops.module[row]), at }));
  const stretches = firstOfEachRun(named.filter(({ name }) => name));
  // A module that several layers share interrupts each of them, and is no stretch of its own.
  const hostOf = (at) =>
    stretches[at - 1]?.name === stretches[at + 1]?.name && stretches[at - 1]?.name;
  const hosts = new Map(stretches.map(({ name }) => [name, new Set()]));
  stretches.forEach(({ name }, at) => hostOf(at) && hosts.get(name).add(hostOf(at)));
  return firstOfEachRun(
    stretches.filter(({ name }, at) => !hostOf(at) || hosts.get(name).size < 2),
  );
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
