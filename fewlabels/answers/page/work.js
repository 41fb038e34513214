// The user's work is a list of steps. The labels follow from it, so undoing and reloading are both a replay.

const FORMULA = /^'*[=+\-@\t\r]/; // escaped as csv_files.py does it

// Rows are stored as the gaps between them, which keeps a step on 100,000 images small.
const toGaps = (rows) => [...rows].sort((a, b) => a - b).map((row, i, sorted) => row - (sorted[i - 1] ?? 0));

function fromGaps(gaps) {
  let row = 0;
  return gaps.map((gap) => (row += gap));
}

function csvCell(text) {
  const safe = FORMULA.test(text) ? `'${text}` : text;
  return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

const csvText = (rows) => rows.map((cells) => `${cells.map(csvCell).join(",")}\r\n`).join("");

class Work {
  key = `fewlabels ${TABLE.id}`;
  steps = [];
  undone = [];
  isStored = true;

  constructor() {
    this.load();
  }

  load() {
    try {
      this.steps = JSON.parse(localStorage.getItem(this.key)) ?? [];
    } catch {
      this.isStored = false; // the browser forbids storage
    }
    this.undone = [];
    this.replay();
  }

  store() {
    try {
      localStorage.setItem(this.key, JSON.stringify(this.steps));
      this.isStored = true;
    } catch {
      this.isStored = false; // forbidden, or full
    }
  }

  replay() {
    const named = (column) => ROWS.map((row) => TABLE.classes[column?.[row]] ?? "");
    this.classes = [...TABLE.classes];
    this.own = named(TABLE.old); // each image's own label, or ""
    this.answer = named(TABLE.label);
    this.runnerUp = named(TABLE.runner_up);
    this.cluster = [...(TABLE.cluster ?? [])];
    this.clusterNames = new Map();
    this.strays = new Set(); // their label was removed, so they do not take their cluster's name
    this.steps.forEach((step) => this.apply(step));
  }

  apply({ kind, gaps = [], name, from, cluster }) {
    const rows = fromGaps(gaps);
    if (kind === "rename") this.rename(from, name);
    if (name && !this.classes.includes(name)) this.classes.push(name);
    if (kind === "label") rows.forEach((row) => (this.own[row] = name));
    if (kind === "accept") rows.forEach((row) => (this.own[row] = this.answer[row]));
    if (kind === "move") rows.forEach((row) => (this.cluster[row] = cluster));
    if (kind === "label" && !name) rows.forEach((row) => this.strays.add(row));
    if (kind === "move") rows.forEach((row) => this.strays.delete(row));
    if (kind === "name cluster") this.clusterNames.set(cluster, name);
  }

  // Renaming a class to another's name merges the two.
  rename(from, to) {
    const renamed = (name) => (name === from ? to : name);
    this.classes = [...new Set(this.classes.map(renamed))];
    for (const column of ["own", "answer", "runnerUp"]) this[column] = this[column].map(renamed);
    this.clusterNames.forEach((name, cluster) => this.clusterNames.set(cluster, renamed(name)));
  }

  add(step) {
    this.steps.push(step);
    this.undone = [];
    this.apply(step);
    this.store();
  }

  // Both return the step, if there was one.
  undo() {
    return this.shift(this.steps, this.undone);
  }

  redo() {
    return this.shift(this.undone, this.steps);
  }

  shift(from, to) {
    const step = from.pop();
    if (step) to.push(step);
    this.replay();
    this.store();
    return step;
  }

  // What Save writes for this image: its own label, or else its cluster's name.
  label(row) {
    if (this.own[row] || isHeldOut(row) || this.strays.has(row)) return this.own[row];
    return this.clusterNames.get(this.cluster[row]) ?? "";
  }

  labelled() {
    return ROWS.filter((row) => this.label(row));
  }

  csv() {
    const cells = (row) => [TABLE.names[row], this.label(row)];
    if (!TABLE.savesSplit) return csvText([["image", "label"], ...this.labelled().map(cells)]);
    const rows = ROWS.filter((row) => this.label(row) || isHeldOut(row));
    const withSplit = (row) => [...cells(row), isHeldOut(row) ? "test" : "train"];
    return csvText([["image", "label", "split"], ...rows.map(withSplit)]);
  }

  clusterNamesCsv(clusters) {
    const rows = clusters.map((cluster) => [String(cluster), this.clusterNames.get(cluster) ?? ""]);
    return csvText([["cluster", "label"], ...rows]);
  }
}

const work = new Work();
