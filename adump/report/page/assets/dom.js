// Building elements. Text enters the page only as text nodes, so a dump's text is never markup.

const LONGEST_UNBROKEN = 14; // characters; a longer word may break between the parts of a path
const LONGEST_NUMBER = 24; // characters of a float64, which must not break at its signs

export const byId = (id) => document.getElementById(id);

/** An element, such as h("td.number", {title: "x"}, "12"). Empty children are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null)
      element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Replace an element's children. One that had the focus hands it to its successor of the same id. */
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.id;
  element.replaceChildren(...children.flat(Infinity).filter((child) => child));
  if (focused) byId(focused)?.focus({ preventScroll: true });
  return element;
}

/** Text whose lines break only at spaces and between the parts of a path, and never in a number. */
export function prose(text) {
  return String(text)
    .split(/(\s+)/)
    .map((word) => {
      if (word.length <= LONGEST_UNBROKEN) return unbroken(word);
      const parts = word.split(/(?<=[/;=]|,(?!\d)|\D\.|\.(?=\D))/);
      const pieces = parts.flatMap((part) =>
        part.length > LONGEST_UNBROKEN ? part.split(/(?<=_)/) : part,
      );
      return pieces.map((piece, at) => [at > 0 && h("wbr"), unbroken(piece)]);
    });
}

function unbroken(word) {
  return word.length <= LONGEST_NUMBER && /[-+]/.test(word) ? h("span.unbroken", word) : word;
}

/** Labels and values, as the terminal prints them. A value is text, or elements. */
export function fields(entries) {
  const rows = entries
    .filter((entry) => entry)
    .map(([label, value]) => [
      h("dt", label),
      h(
        label === "looks like" ? "dd.strong" : "dd",
        typeof value === "string" ? prose(value) : value,
      ),
    ]);
  return rows.length > 0 && h("dl", rows);
}

export const badge = (verdict) => h(`span.badge.${verdict}`, verdict);

export const notice = (...children) => h("div.notice", { role: "status" }, children);

/** A command to run, with a button that copies it. */
export function command(line) {
  const code = h("code", prose(line));
  const copy = async (event) => {
    getSelection().selectAllChildren(code);
    await navigator.clipboard?.writeText(line).then(
      () => (event.target.textContent = "Copied"),
      () => {},
    );
  };
  return h("span.command", code, h("button.small", { type: "button", onclick: copy }, "Copy"));
}

export const labelled = (label, control) => h("label.control", h("span", label), control);

/** A menu of [value, text] pairs. */
export function menu(id, choices, chosen, onChoice) {
  const options = choices.map(([value, text]) =>
    h("option", { value, selected: String(value) === String(chosen) }, text),
  );
  return h("select", { id, onchange: (event) => onChoice(event.target.value) }, options);
}

export function button(id, text, onclick, disabled = false) {
  // Not `disabled`, which would drop the focus of someone who has just pressed it.
  const attributes = { id, type: "button", "aria-disabled": disabled && "true" };
  return h("button", { ...attributes, onclick: () => disabled || onclick() }, text);
}

/**
 * A table that becomes a list of cards on a narrow screen. A column has a `title`, a `cell`
 * function, and may have a `kind` ("number", "wide" or "remark") and a `header` element with `attributes`.
 */
export function grid(columns, items, rowAttributes = () => ({})) {
  const kind = (column) => (column.kind ? `.${column.kind}` : "");
  const head = columns.map((column) =>
    h(`th${kind(column)}`, { scope: "col", ...column.attributes }, column.header ?? column.title),
  );
  const row = (item) =>
    columns.map((column) =>
      h(`td${kind(column)}`, { "data-title": column.title }, column.cell(item)),
    );
  const body = items.map((item) => h("tr", rowAttributes(item), row(item)));
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}
