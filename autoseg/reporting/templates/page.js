"use strict";

const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;

function sortTable(table, heading) {
  const isAscending = heading.getAttribute("aria-sort") !== "ascending";
  for (const cell of heading.parentNode.cells) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
  const isNumeric = heading.classList.contains("n");
  const items = [...table.tBodies[0].rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, key: isNumeric ? parseFloat(text) : text };
  });
  // Missing values sort last in both directions.
  const isMissing = (item) => Number.isNaN(item.key);
  const compareKeys = (a, b) => (isNumeric ? a.key - b.key : compareNames(a.key, b.key)) * (isAscending ? 1 : -1);
  items.sort((a, b) => isMissing(a) - isMissing(b) || compareKeys(a, b) || 0);
  table.tBodies[0].replaceChildren(...items.map((item) => item.row));
}

for (const table of document.querySelectorAll("table.sortable")) {
  if (table.tBodies[0].rows.length < 2) continue;
  for (const heading of table.querySelectorAll("thead th:not(.plot)")) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    button.addEventListener("click", () => sortTable(table, heading));
    heading.append(button);
  }
}

for (const table of document.querySelectorAll("table.searchable")) {
  const label = "Find a case or structure";
  const input = Object.assign(document.createElement("input"), { type: "search", placeholder: label, ariaLabel: label });
  input.addEventListener("input", () => {
    const terms = input.value.toLowerCase().split(/\s+/);
    for (const row of table.tBodies[0].rows) {
      const names = `${row.cells[0].textContent} ${row.cells[1].textContent}`.toLowerCase();
      row.hidden = !terms.every((term) => names.includes(term));
    }
  });
  table.parentNode.before(input);
}
