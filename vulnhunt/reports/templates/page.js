"use strict";
// The page is whole without this. It adds filters and arrow keys to the map, and opens what a link points at.

function reveal(id) {
  let target = document.getElementById(id);
  while ((target = target?.closest("details:not([open])"))) target.open = true;
}
addEventListener("hashchange", () => reveal(location.hash.slice(1)));
addEventListener("click", (event) => reveal(event.target.closest("a")?.hash.slice(1)));
reveal(location.hash.slice(1));

let closed = [];
addEventListener("beforeprint", () => {
  closed = [...document.querySelectorAll(".entry:not([open]), .entry details:not([open])")];
  for (const each of closed) each.open = true;
});
addEventListener("afterprint", () => {
  for (const each of closed) each.open = false;
});

const panel = document.getElementById("unit");
const tables = [...document.querySelectorAll(".map table")];

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function describe(cell) {
  const attack = cell.closest("table").rows[0].cells[cell.cellIndex].textContent;
  const heading = element("p", element("strong", attack), " in ", cell.parentNode.cells[0].textContent);
  const notes = [...cell.children].map((mark) => {
    const note = element("p", element("b", `${mark.textContent}.`), " ", mark.title);
    for (const label of mark.dataset.labels?.split(" ") ?? []) {
      note.append(" ", Object.assign(element("a", `Open ${label}`), { href: `#${label}` }));
    }
    return note;
  });
  if (!notes.length) notes.push(element("p", "No unit was planned here, so nobody looked for this class."));
  panel.replaceChildren(heading, ...notes);
}

// Each table is one stop for the Tab key, however many cells it has.
function makeTabStop(table, cell) {
  table.querySelector("td[tabindex]")?.removeAttribute("tabindex");
  if (cell) cell.tabIndex = 0;
}

function select(table, cell) {
  if (cell?.tagName !== "TD") return;
  makeTabStop(table, cell);
  cell.focus({ preventScroll: true });
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function move(table, event) {
  const cell = event.target;
  const rows = [...table.tBodies[0].rows].filter((row) => !row.hidden);
  const row = rows.indexOf(cell.parentNode);
  const column = cell.cellIndex;
  const last = cell.parentNode.cells.length - 1;
  const place = {
    ArrowUp: [row - 1, column],
    ArrowDown: [row + 1, column],
    ArrowLeft: [row, column - 1],
    ArrowRight: [row, column + 1],
    PageUp: [Math.max(row - 10, 0), column],
    PageDown: [Math.min(row + 10, rows.length - 1), column],
    Home: [event.ctrlKey ? 0 : row, 1],
    End: [event.ctrlKey ? rows.length - 1 : row, last],
  }[event.key];
  if (event.key === "Enter") {
    panel.querySelector("a")?.click();
  } else if (place && !event.altKey && !event.metaKey) {
    event.preventDefault();
    select(table, rows[place[0]]?.cells[place[1]]);
  }
}

function filter() {
  const words = document.getElementById("find").value.trim().toLowerCase();
  const outcome = document.getElementById("show").value;
  let shown = 0;
  let all = 0;
  for (const table of tables) {
    for (const row of table.tBodies[0].rows) {
      const named = row.cells[0].textContent.toLowerCase().includes(words);
      row.hidden = !named || (outcome !== "" && !row.querySelector(`.${outcome}`));
      shown += !row.hidden;
      all += 1;
    }
    makeTabStop(table, table.querySelector("tr:not([hidden]) td"));
  }
  document.getElementById("shown").textContent = `${shown} of ${all} rows`;
}

if (panel) {
  const controls = document.querySelector(".controls");
  controls.hidden = panel.hidden = false;
  controls.addEventListener("input", filter);
  for (const table of tables) {
    table.setAttribute("role", "grid");
    table.addEventListener("click", (event) => select(table, event.target.closest("td")));
    table.addEventListener("keydown", (event) => move(table, event));
    table.addEventListener("focusin", (event) => describe(event.target));
  }
  filter();
}
