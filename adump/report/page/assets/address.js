// All that the reader has chosen lives in the address, so reload, Back and a link restore it.
import { h } from "./dom.js";

const watchers = [];

const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export let state = readAddress();

function addressWith(changes) {
  const kept = Object.entries({ ...state, ...changes }).filter(([, value]) => (value ?? "") !== "");
  return `#${String(new URLSearchParams(kept)).replace(/%2C|%3A|%2F/g, decodeURIComponent)}`;
}

/** Change the state. With `replace`, Back skips the state before. */
export function go(changes, { replace = false } = {}) {
  const address = addressWith(changes);
  if (address === addressWith({})) return;
  history[replace ? "replaceState" : "pushState"](null, "", address);
  announce();
}

function announce() {
  const before = state;
  state = readAddress();
  for (const { keys, draw } of watchers) {
    if (keys.some((key) => before[key] !== state[key])) draw();
  }
}

/** Call `draw` now, and whenever one of these parts of the state changes. */
export function watch(keys, draw) {
  watchers.push({ keys, draw });
  draw();
}

export const cleared = (keys) => Object.fromEntries(keys.map((key) => [key, null]));

/** A link to a change of the state. It also opens in a new tab, and can be copied. */
export function link(changes, attributes, ...children) {
  const refresh = (event) => (event.currentTarget.href = addressWith(changes));
  const follow = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  const events = { onclick: follow, onpointerenter: refresh, onfocus: refresh };
  return h("a", { href: addressWith(changes), ...events, ...attributes }, children);
}

addEventListener("popstate", announce);
addEventListener("hashchange", announce);
