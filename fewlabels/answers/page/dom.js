// What Python wrote, and small helpers. The user's text enters the page only as text nodes, never as HTML.

const byId = (id) => document.getElementById(id);
const TABLE = JSON.parse(byId("table").textContent);
const ROWS = TABLE.names.map((_, row) => row);
const THOUSANDTHS = 1000;

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const number = (n) => n.toLocaleString("en");
const counted = (n, thing) => `${number(n)} ${thing}${n === 1 ? "" : "s"}`;
const percent = (row) => `${Math.floor((100 * TABLE.confidence[row]) / THOUSANDTHS)}%`;
const novelty = (row) => (TABLE.novelty[row] / THOUSANDTHS).toFixed(2);
const tidy = (name) => name.normalize("NFC").trim();

// A held-out image only measures a model, so no model's answer may become its label.
const isHeldOut = (row) => row >= TABLE.firstHeldOut;
