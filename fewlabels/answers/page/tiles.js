// What is shown of one image, one group and one class. review.js says what a click on them does.

const GOLDEN_ANGLE = 137.5; // degrees of hue between classes, which keeps any few of them far apart
const KEYS = [..."1234567890"];

function coloured(node, name) {
  const place = work.classes.indexOf(name);
  node.style.setProperty("--hue", 250 + GOLDEN_ANGLE * place);
  node.classList.toggle("coloured", place >= 0);
  return node;
}

// A class that is named by a digit has that key. The first few others share the keys that are left.
function classKeys() {
  const free = KEYS.filter((key) => !work.classes.includes(key));
  return new Map(work.classes.map((name) => [name, KEYS.includes(name) ? name : free.shift()]));
}

function answer(row, clusters) {
  return TABLE.cluster ? `Cluster ${clusters[row]}` : work.answer[row];
}

function makeTile(row) {
  const tile = element(
    "div",
    { className: "tile", role: "option", title: TABLE.names[row], ariaLabel: TABLE.names[row] },
    picture(row),
    element("span", { className: "tick", title: "Add to the selection" }, "✓"),
    element("span", { className: "zoom", title: "Open large" }, "⤢"),
    element("span", { className: "flag" }),
    element("p", {}, element("span", { className: "chip" }), element("small")),
  );
  tile.dataset.row = row;
  return tile;
}

function paintTile(tile, row, view) {
  const label = work.label(row);
  const isSuspect = TABLE.suspect?.[row] && label && label !== work.answer[row];
  const chip = coloured(tile.querySelector(".chip"), label);
  chip.textContent = label || answer(row, work.cluster);
  chip.classList.toggle("inherited", Boolean(label) && !work.own[row]);
  let score = TABLE.confidence ? percent(row) : "";
  if (label && TABLE.label && label !== work.answer[row]) score = ""; // it is the confidence in another class
  tile.querySelector("small").textContent = view.id === "most-novel" ? novelty(row) : score;
  const flag = tile.querySelector(".flag");
  flag.textContent = isSuspect ? `${work.answer[row]}?` : isHeldOut(row) ? "held out" : "";
  flag.classList.toggle("suspect", Boolean(isSuspect));
}

const groupName = (section) => section.name ?? work.clusterNames.get(section.cluster) ?? "";

function makeHeading(section) {
  const isCluster = "cluster" in section;
  const name = element("input", { placeholder: isCluster ? "Name it" : "No label" });
  name.ariaLabel = isCluster ? `Name of cluster ${section.cluster}` : `Rename ${section.name}`;
  name.disabled = !isCluster && !section.name;
  return element(
    "div",
    { className: "heading" },
    element("i", { className: "dot" }),
    isCluster && element("h2", {}, `Cluster ${section.cluster}`),
    name,
    element("small"),
    element("button", { className: "select-all quiet" }, "Select"),
    element("button", { className: "fold quiet" }),
  );
}

function paintHeading(heading, section) {
  const name = groupName(section);
  const input = heading.querySelector("input");
  heading.section = section;
  coloured(heading, name);
  if (input !== document.activeElement) input.value = name;
  heading.querySelector("small").textContent = number(section.rows.length);
  heading.querySelector(".fold").textContent = section.isFolded ? "Show all" : "Show fewer";
  heading.querySelector(".fold").hidden = !section.canFold;
}

function makeClassItem(name, key, count) {
  const button = element(
    "button",
    { className: "class", title: name },
    element("kbd", {}, key),
    element("span", {}, name),
    element("small", {}, number(count)),
  );
  const rename = element("button", { className: "rename quiet", title: "Rename", ariaLabel: `Rename ${name}` }, "✎");
  return coloured(element("li", { className: "class-item", name }, button, rename), name);
}

function makeNewClassItem(name) {
  const parts = [element("kbd", {}, "+"), element("span", {}, `Add “${name}”`)];
  const button = element("button", { className: "class", title: "Shift+Enter" }, ...parts);
  return element("li", { className: "class-item", name }, button);
}

function facts(row) {
  const known = [
    ["Your label", work.label(row)],
    ["Answer", answer(row, TABLE.cluster)],
    ["Confidence", TABLE.confidence && percent(row)],
    ["Runner-up", work.runnerUp[row]],
    ["Novelty", TABLE.novelty && novelty(row)],
    ["Suspect", TABLE.suspect?.[row] && "the old label may be wrong"],
    ["Held out", isHeldOut(row) && "its label only measures the model"],
  ];
  return known
    .filter(([, value]) => value)
    .map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
}
