// What each run does at one place, side by side, with what the other lacks marked.
import { link } from "./address.js";
import { h, prose } from "./dom.js";
import { opening } from "./op-links.js";

/** Pairs of calls, with null for a gap. The longest common run of types stands level. */
function aligned(ours, theirs) {
  const common = Array.from({ length: ours.length + 1 }, () => Array(theirs.length + 1).fill(0));
  for (let a = ours.length - 1; a >= 0; a--) {
    for (let e = theirs.length - 1; e >= 0; e--) {
      common[a][e] =
        ours[a].type === theirs[e].type
          ? common[a + 1][e + 1] + 1
          : Math.max(common[a + 1][e], common[a][e + 1]);
    }
  }
  const pairs = [];
  for (let a = 0, e = 0; a < ours.length || e < theirs.length;) {
    const hasBoth = a < ours.length && e < theirs.length;
    if (hasBoth && (ours[a].type === theirs[e].type || common[a + 1][e + 1] === common[a][e]))
      pairs.push([ours[a++], theirs[e++]]);
    else if (e === theirs.length || (hasBoth && common[a + 1][e] === common[a][e]))
      pairs.push([ours[a++], null]);
    else pairs.push([null, theirs[e++]]);
  }
  return pairs;
}

function callCell(call, other) {
  if (!call) return h("div.muted", "nothing");
  const marked = (text, differs) => h(differs ? "mark" : "span", prose(text));
  const name = call.row === null ? prose(call.name) : link(opening(call.row), {}, prose(call.name));
  const facts = call.facts.map((fact) =>
    h("div.detail", marked(fact, other && !other.facts.includes(fact))),
  );
  return h(
    "div",
    h("div.strong", marked(call.type, call.type !== other?.type)),
    h("div", name),
    facts,
  );
}

export function sidesSection([ours, theirs]) {
  const cells = aligned(ours, theirs).map(([call, other]) => [
    callCell(call, other),
    callCell(other, call),
  ]);
  const heads = ["This run", "The expected run"].map((title) => h("h4", title));
  return h("section", { id: "sides" }, h("h3", "Side by side"), h("div.sides", heads, cells));
}
