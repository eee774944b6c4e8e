// The controls of the filter.
import { cleared, go, state, watch } from "./address.js";
import { button, byId, fill, h, labelled, menu } from "./dom.js";
import { count } from "./numbers.js";
import { ops, VERDICTS } from "./run.js";
import { FILTER_KEYS, filteredRows, indexRanges, PARTS } from "./selection.js";

const TYPING_PAUSE = 150; // milliseconds

export function startFilterBar() {
  const boxes = [
    textBox("find", "Name, type or cause", "softmax, or layers.*.mlp"),
    ops.module.words.some((path) => path) && textBox("module", "Module", "layers.1"),
    textBox("index", "Index", "3, 10-20"),
  ];
  const choices = h("div.controls");
  byId("filter").addEventListener("submit", (event) => event.preventDefault());
  fill(byId("filter"), h("div.controls.boxes", boxes), choices);
  watch(FILTER_KEYS, () => {
    const isFiltered = FILTER_KEYS.some((key) => state[key]);
    const clear = () => go(cleared([...FILTER_KEYS, "page"]));
    const isWrong = !indexRanges(state.index ?? "");
    byId("filter-index").setAttribute("aria-invalid", isWrong);
    fill(
      choices,
      PARTS.map(partMenu),
      h("div.chips", { role: "group", "aria-label": "Verdicts" }, verdictChips()),
      button("filter-clear", "Clear the filter", clear, !isFiltered),
      isWrong &&
        h("p.wrong", { role: "alert" }, "An index is a number or a range, such as 3, 10-20."),
    );
  });
}

/** One spell of typing makes one entry in the history. */
function textBox(key, title, placeholder) {
  let timer, isTyping;
  const apply = () => {
    go({ [key]: input.value, page: null }, { replace: isTyping });
    isTyping = document.activeElement === input;
  };
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(apply, TYPING_PAUSE);
  };
  const attributes = {
    id: `filter-${key}`,
    type: "search",
    placeholder,
    autocomplete: "off",
    spellcheck: "false",
  };
  const input = h("input", { ...attributes, oninput, onblur: () => (isTyping = false) });
  watch([key], () => {
    if (input.value === (state[key] ?? "")) return;
    input.value = state[key] ?? "";
    isTyping = false;
  });
  return labelled(title, input);
}

function partMenu({ key, title, values }) {
  const choices = [["", "all"], ...values.map((value) => [value, String(value)])];
  const choose = (value) => go({ [key]: value, page: null });
  return labelled(title, menu(`filter-${key}`, choices, state[key] ?? "", choose));
}

/** Each counts the operators that the rest of the filter lets through. */
function verdictChips() {
  const counts = Object.fromEntries(VERDICTS.map((verdict) => [verdict, 0]));
  for (const row of filteredRows(FILTER_KEYS.filter((key) => key !== "verdict")))
    counts[ops.verdict[row]]++;
  const chosen = state.verdict?.split(",") ?? [];
  const offered = VERDICTS.filter(
    (verdict) => ops.verdict.words.includes(verdict) || chosen.includes(verdict),
  );
  return offered.map((verdict) => {
    const isChosen = chosen.includes(verdict);
    const next = isChosen ? chosen.filter((other) => other !== verdict) : [...chosen, verdict];
    const onclick = () => go({ verdict: next.join(","), page: null });
    const attributes = {
      id: `filter-${verdict}`,
      type: "button",
      "aria-pressed": String(isChosen),
      onclick,
    };
    return h(`button.chip.${verdict}`, attributes, `${count(counts[verdict])} ${verdict}`);
  });
}
