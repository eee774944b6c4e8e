// The names along the chart of errors.
import { allRows, ops, stepsOf } from "./run.js";
import { PARTS } from "./selection.js";

const TICKS_PER_PART = 3; // with less room than this, only the parts are named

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

const isMajor = (name) => isNumbered(name) || name === "update";

const firstOfEachRun = (stretches) =>
  stretches.filter(({ name }, at) => name !== stretches[at - 1]?.name);

const trainingStepOf = (row) => `${ops.rank[row]} ${ops.trainStep[row]}`;
const lastBackward = new Map(
  allRows.filter((row) => ops.backward[row]).map((row) => [trainingStepOf(row), row]),
);

/** What follows a training step's last backward pass is taken for the optimizer's update. */
function phaseOf(row) {
  if (ops.backward[row]) return "backward";
  const isAfter = ops.trainStep[row] !== null && row > lastBackward.get(trainingStepOf(row));
  return isAfter ? "update" : "forward";
}

/** Where each step, token or rank begins; none if the rows are all of one. */
function partStretches(rows) {
  const varies = ({ key }) => rows.some((row) => ops[key][row] !== ops[key][rows[0]]);
  const varying = PARTS.filter(varies);
  const hasOwnSteps = PARTS.some(({ key }) => key === "step");
  const word = ({ key, title }) =>
    key === "trainStep" && !hasOwnSteps ? "step" : title.toLowerCase();
  const nameOf = (row) =>
    varying
      .filter(({ key }) => ops[key][row] !== null)
      .map((part) => `${word(part)} ${ops[part.key][row]}`)
      .join(", ");
  return varying.length ? firstOfEachRun(rows.map((row, at) => ({ name: nameOf(row), at }))) : [];
}

/** Those that are at least `spacing` apart. A major name takes the place of another. */
function spaced(stretches, spacing) {
  const kept = [];
  for (const stretch of stretches) {
    const last = kept.at(-1);
    if (!last || stretch.at - last.at >= spacing) kept.push(stretch);
    else if (isMajor(stretch.name) && !isMajor(last.name)) kept.splice(-1, 1, stretch);
  }
  return kept;
}

const byPlace = (stretches) => new Map(stretches.map(({ name, at }) => [at, name]));

/**
 * At most `most` `names` for the axis, by place, and the `parts` to set apart. Where the names are
 * those of the parts, the parts have none of their own.
 */
export function runTicks(rows, most) {
  const [parts, spacing] = [partStretches(rows), rows.length / most];
  if (spacing > 1 && parts.length * TICKS_PER_PART > most) {
    const named = spaced(
      parts.filter(({ name }) => name),
      spacing,
    );
    return { names: byPlace(named), parts: named.map(({ at }) => ({ name: "", at })) };
  }
  const phases = firstOfEachRun(rows.map((row, at) => ({ name: phaseOf(row), at })));
  const isTraining = spacing > 1 && parts.length > 0 && phases.length > 1;
  return { names: isTraining ? byPlace(spaced(phases, spacing)) : layerTicks(rows, most), parts };
}

/** Stretches of operators in one layer: the first numbered part of their module's path. */
function layerStretches(rows) {
  const steps = ownSteps([...new Set(rows.map((row) => ops.module[row]))], 0);
  const layerOf = new Map(
    [...steps].map(([path, own]) => [
      path,
      joinSteps(own.some(isNumbered) ? [own.find(isNumbered)] : own.slice(0, 2)),
    ]),
  );
  const nameOf = (row) => {
    const [phase, layer] = [phaseOf(row), layerOf.get(ops.module[row])];
    if (phase === "update") return phase;
    return layer && phase === "backward" ? `backward ${layer}` : layer;
  };
  const named = rows.map((row, at) => ({ name: nameOf(row), at }));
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
function layerTicks(rows, most) {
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
  return byPlace(spaced(stretches, spacing));
}
