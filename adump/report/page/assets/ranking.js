// The precision ranking: which modules cost the results most, and which to keep wide.
import { go, link, state, watch } from "./address.js";
import { byId, command, fields, fill, grid, h, labelled, menu, notice, prose } from "./dom.js";
import { ops, page } from "./run.js";
import { ask } from "./source.js";

const DECADES = 4; // of the effects, below the largest, that the bars span
const NARROW_TYPES = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"];

export function startRanking() {
  const [form, result] = [h("div"), h("div")];
  const about =
    "The modules, by what their rounding or quantisation costs the results, and the fewest to keep in float32.";
  fill(byId("ranking"), h("p.muted", about), form, result);
  if (page.ranking) return fill(result, rankingParts(page.ranking));
  if (!page.served)
    return fill(
      result,
      notice(
        h("p", "This file holds no ranking, which takes simulated runs. For one that does, run:"),
        command(page.commands.precision),
      ),
    );
  watch(["limit", "narrow"], async () => {
    const { limit, narrow = "" } = state;
    fill(form, rankingForm());
    fill(result, limit && notice("Simulating the run. A large model takes some minutes…"));
    if (!limit) return;
    const parts = await ask("ranking", { limit, narrow }).then(rankingParts, (error) =>
      notice(prose(error.message)),
    );
    if (limit === state.limit && narrow === (state.narrow ?? "")) fill(result, parts);
  });
}

function rankingForm() {
  const limit = h("input.range", {
    id: "ranking-limit",
    value: state.limit ?? "0.01",
    inputmode: "decimal",
    required: true,
  });
  const types = [["", "the run's own, or float16"], ...NARROW_TYPES.map((type) => [type, type])];
  const narrow = menu("ranking-narrow", types, state.narrow, () => {});
  const onsubmit = (event) => {
    event.preventDefault();
    go({ limit: limit.value, narrow: narrow.value });
  };
  const start = h("button.action", { id: "ranking-start" }, "Rank the modules");
  return h(
    "form.controls",
    { onsubmit },
    labelled("Error to allow", limit),
    !page.answer.expected && labelled("Narrow type", narrow),
    start,
  );
}

function rankingParts({ headline, advice, modules, tensors }) {
  const top = Math.log10(
    Math.max(...modules.map(({ effect }) => (effect < 1e308 ? effect : 0))) || 1,
  );
  const bar = ({ effect, cells }) => {
    const share = effect
      ? Math.min(Math.max(1 - (top - Math.log10(effect)) / DECADES, 0.01), 1)
      : 0;
    return h("span.bar", h(cells[0] ? "i.kept" : "i", { style: `width: ${100 * share}%` }));
  };
  const name = ({ cells, overflows }) => {
    const filter = ops.module.words.includes(cells[5])
      ? { module: cells[5], find: null }
      : { module: null, find: cells[5] };
    const marks = [
      cells[0] && h("span.badge.inherited", "keep wide"),
      " ",
      overflows && h("span.badge.fault", "overflows"),
    ];
    return [
      link({ view: "operators", page: null, ...filter }, { class: "name" }, prose(cells[5])),
      " ",
      marks,
    ];
  };
  const cell = (title, at) => ({ title, kind: "number", cell: ({ cells }) => cells[at] });
  const columns = [
    { title: "module", kind: "wide", cell: name },
    { title: "effect, on a log scale", cell: bar },
    ...[cell("effect", 1), cell("added error", 2), cell("headroom", 3), cell("underflow", 4)],
  ];
  const meaning =
    "Effect is the results' error if that module alone were narrow; ~ marks an estimate from a group of modules. Headroom is how many times its largest value fits into the range.";
  const tensorColumns = ["tensor", "kind", "dtype", "SQNR dB", "to expected"].map((title, at) => ({
    title,
    kind: ["wide", "", ""][at] ?? "number",
    cell: (row) => prose(row[at]),
  }));
  return [
    h("h2", prose(headline)),
    fields(advice),
    modules.length > 0 && [h("p.muted", meaning), grid(columns, modules)],
    tensors.length > 0 && [
      h("h3", "Quantised tensors, the noisiest first"),
      grid(tensorColumns, tensors),
    ],
  ];
}
