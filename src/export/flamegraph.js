// Zoom and search for the flame graph. Names are only ever read from, and written to, text nodes.
"use strict";

/** @typedef {{node: SVGGElement, start: number, end: number, depth: number, name: string, title: string}} Box */

/** @type {Box[]} */
const boxes = Array.from(/** @type {NodeListOf<SVGGElement>} */ (document.querySelectorAll(".frame")), (node) => ({
  node,
  start: Number(node.dataset.start),
  end: Number(node.dataset.start) + Number(node.dataset.value),
  depth: Number(node.dataset.depth),
  name: node.dataset.name ?? "",
  title: node.firstChild?.textContent ?? "",
}));

/** @param {string} id @param {string} text */
function show(id, text) {
  document.getElementById(id)?.replaceChildren(text);
}

/** @param {string} text @param {number} width */
function fit(text, width) {
  const columns = Math.floor((width - 6) / LAYOUT.character);
  if (columns < 3) return "";
  return text.length <= columns ? text : text.slice(0, columns - 1) + "…";
}

/** @param {Box} chosen */
function zoom(chosen) {
  const scale = (LAYOUT.width - 2 * LAYOUT.margin) / (chosen.end - chosen.start);
  for (const { node, start, end, depth, name } of boxes) {
    const [from, to] = [Math.max(start, chosen.start), Math.min(end, chosen.end)];
    node.classList.toggle("hidden", to <= from);
    node.classList.toggle("above", depth < chosen.depth);
    const [x, width] = [LAYOUT.margin + (from - chosen.start) * scale, Math.max(0, to - from) * scale];
    const [, rectangle, label] = node.children;
    rectangle.setAttribute("x", x.toFixed(2));
    rectangle.setAttribute("width", width.toFixed(2));
    label.setAttribute("x", (x + 3).toFixed(2));
    label.replaceChildren(fit(name, width));
  }
  document.getElementById("reset")?.classList.toggle("hidden", chosen.depth === 0);
}

/** Text that is no regular expression is looked for as it is.
 * @param {string} text @returns {(name: string) => boolean} */
function matcher(text) {
  try {
    const pattern = new RegExp(text);
    return (name) => pattern.test(name) || name.includes(text);
  } catch {
    return (name) => name.includes(text);
  }
}

/** @param {string} text */
function search(text) {
  const matches = matcher(text);
  const found = boxes.filter((box) => box.node.classList.toggle("match", text !== "" && box.depth > 0 && matches(box.name)));
  // A match inside another must not count twice.
  let [covered, reached] = [0, 0];
  for (const { start, end } of found.sort((a, b) => a.start - b.start)) {
    covered += Math.max(0, end - Math.max(start, reached));
    reached = Math.max(reached, end);
  }
  show("matched", text === "" ? "" : `Matched ${((100 * covered) / boxes[0].end).toFixed(1)}% of all`);
}

function ask() {
  const text = prompt("Search for functions (a regular expression; empty to clear)");
  if (text !== null) search(text);
}

if (boxes.length > 0) {
  for (const box of boxes) {
    box.node.addEventListener("click", () => zoom(box));
    box.node.addEventListener("mouseover", () => show("details", fit(box.title, LAYOUT.width - 2 * LAYOUT.margin)));
  }
  document.getElementById("reset")?.addEventListener("click", () => zoom(boxes[0]));
  document.getElementById("search")?.addEventListener("click", ask);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") zoom(boxes[0]);
    if (event.key === "/") {
      event.preventDefault();
      ask();
    }
  });
}
