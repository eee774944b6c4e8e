"use strict";
// Only one page of rows is ever in the document, and text enters it through textContent alone.
const PAGE = 25;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const TITLES = { index: "op", ratio: "error / tolerance" };
const columns = ["index", "rank", "step", "verdict", "name", "type", "ratio", "detail"].filter(
  (column) => data[column],
);
const state = { column: null, sign: 1, page: 0, rows: [] };

function value(column, row) {
  const cells = data[column];
  return cells.words ? cells.words[cells.rows[row]] : cells[row];
}

function shown(column, row) {
  const found = value(column, row);
  if (found === null) return "";
  if (column !== "ratio" || found === 0) return String(found);
  if (found >= 1e308) return "unbounded";
  return found >= 1e4 || found < 1e-2 ? found.toExponential(2) : String(found);
}

function select() {
  const needle = byId("filter").value.trim().toLowerCase();
  const verdict = byId("verdict").value;
  const searched = ["name", "type", "detail"].map((column) => {
    const hits = data[column].words.map((word) => word.toLowerCase().includes(needle));
    return (row) => hits[data[column].rows[row]];
  });
  state.rows = [...data.index.keys()].filter(
    (row) => (!verdict || value("verdict", row) === verdict) && searched.some((hit) => hit(row)),
  );
  if (state.column) {
    const keys = data.index.map((_, row) => value(state.column, row));
    const order = (a, b) => (a === null) - (b === null) || state.sign * ((a > b) - (a < b));
    state.rows.sort((a, b) => order(keys[a], keys[b]));
  }
  turn(0);
}

function turn(page) {
  state.page = page;
  const start = page * PAGE;
  const rows = state.rows.slice(start, start + PAGE);
  byId("ops").tBodies[0].replaceChildren(...rows.map(line));
  const range = rows.length ? `${start + 1} to ${start + rows.length}` : "0";
  byId("shown").textContent = `${range} of ${state.rows.length.toLocaleString("en")}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = start + PAGE >= state.rows.length;
}

function line(row) {
  const tr = document.createElement("tr");
  tr.className = value("verdict", row);
  const fault = byId(`op-${data.index[row]}`);
  for (const column of columns) {
    const td = tr.insertCell();
    td.className = ["name", "type", "detail"].includes(column) ? column : `${column} short`;
    const holder = fault && column === "name" ? td.appendChild(document.createElement("a")) : td;
    holder.textContent = shown(column, row);
    if (holder !== td) holder.href = `#${fault.id}`;
  }
  if (fault) {
    tr.classList.add("opens");
    tr.addEventListener("click", () => {
      fault.open = true;
      fault.scrollIntoView();
    });
  }
  return tr;
}

const head = byId("ops").tHead.rows[0];
for (const column of columns) {
  const th = head.appendChild(document.createElement("th"));
  const button = th.appendChild(document.createElement("button"));
  button.textContent = TITLES[column] ?? column;
  th.addEventListener("click", () => {
    state.sign = state.column === column ? -state.sign : column === "ratio" ? -1 : 1;
    state.column = column;
    for (const other of head.cells) other.removeAttribute("aria-sort");
    th.setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
    select();
  });
}
byId("filter").addEventListener("input", select);
byId("verdict").addEventListener("change", select);
byId("previous").addEventListener("click", () => turn(state.page - 1));
byId("next").addEventListener("click", () => turn(state.page + 1));
select();
