"use strict";
// The pages are whole without this. It adds the keys, and selecting all rows.

const links = [...document.querySelectorAll("a.open")];
const boxes = [...document.querySelectorAll("tbody input[type=checkbox]")];
const triage = document.getElementById("triage");
const STATES = { f: "false-positive", a: "accepted", o: "open" };

document.getElementById("all")?.addEventListener("change", (event) => {
  for (const box of boxes) box.checked = event.target.checked;
});

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("select, input:not([type=checkbox])")) {
    if (key === "Escape") target.blur();
    return;
  }
  const row = links.findIndex((link) => link.closest("tr").contains(target));
  if (key === "j" || key === "k") {
    links[Math.max(0, row + (key === "j" ? 1 : -1))]?.focus();
  } else if (key === "x" && boxes[row]) {
    boxes[row].checked = !boxes[row].checked;
  } else if (key === "/") {
    document.querySelector("#filter input")?.focus();
  } else if (triage && Object.hasOwn(STATES, key)) {
    if (boxes[row] && !boxes.some((box) => box.checked)) boxes[row].checked = true;
    triage.elements.state.value = STATES[key];
    triage.elements.reason.focus();
  } else {
    return;
  }
  event.preventDefault();
});
