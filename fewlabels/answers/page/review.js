// The page's state, and what each key and click does to it.

const NOTICE_MS = 4000;
const MOST_CLASSES_LISTED = 300; // the box above the list finds the others

const state = {
  view: VIEWS.find((view) => `#${view.id}` === location.hash) ?? VIEWS[0],
  reversed: false,
  selected: new Set(),
  cursor: undefined, // the row that the arrows move from, and that opens large
  anchor: undefined, // where a range starts
  large: undefined, // the row in the viewer, while it is open
  savedCsv: work.csv(),
};

const grid = new Grid(byId("grid"), {
  tile: makeTile,
  heading: makeHeading,
  paintHeading,
  paintTile(tile, row) {
    paintTile(tile, row, state.view);
    tile.ariaSelected = state.selected.has(row);
  },
});

// ---------------------------------------------------------------- showing

function sections() {
  const wanted = byId("search").value.toLowerCase();
  const matches = (row) => TABLE.names[row].toLowerCase().includes(wanted);
  const all = state.view.sections(state.reversed).map((section) => ({
    ...section,
    ...(state.view.hasGroups && { key: `${state.view.id} ${section.cluster ?? section.name}` }),
    rows: wanted ? section.rows.filter(matches) : section.rows,
  }));
  return all.filter((section) => section.rows.length);
}

function showViews() {
  VIEWS.forEach((view, place) => {
    const tab = byId("views").children[place];
    const badge = view.badge?.();
    tab.replaceChildren(view.title, badge ? element("small", {}, number(badge)) : "");
    tab.ariaCurrent = view === state.view;
  });
  byId("hint").textContent = state.view.hint;
  byId("reverse").hidden = !(state.view.hasGroups && TABLE.confidence);
  byId("reverse").ariaPressed = state.reversed;
}

// The classes that fit what is typed, best first. The first is the one that Enter takes.
function matchingClasses(typed) {
  const wanted = typed.toLowerCase();
  const tests = [
    (name) => name === typed,
    (name) => name.toLowerCase() === wanted,
    (name) => name.toLowerCase().startsWith(wanted),
  ];
  return [...new Set(tests.flatMap((test) => work.classes.filter(test)))];
}

function showClasses() {
  const typed = tidy(byId("class-name").value);
  const labelled = work.labelled();
  const counts = new Map();
  for (const row of labelled) counts.set(work.label(row), (counts.get(work.label(row)) ?? 0) + 1);
  const keys = classKeys();
  const listed = matchingClasses(typed).slice(0, MOST_CLASSES_LISTED);
  const items = listed.map((name) => makeClassItem(name, keys.get(name), counts.get(name) ?? 0));
  if (typed && !work.classes.includes(typed)) items.push(makeNewClassItem(typed));
  if (typed) items[0].classList.add("chosen");
  byId("classes").replaceChildren(...items);
  byId("progress").textContent = `${number(labelled.length)} of ${counted(ROWS.length, "image")} labelled`;
}

function showSelection() {
  byId("selection").hidden = !state.selected.size || state.large !== undefined;
  byId("selected").textContent = `${number(state.selected.size)} selected`;
  grid.draw();
  if (state.large === undefined) return;
  if (state.large !== state.cursor) byId("large").replaceChildren(picture(state.cursor, 0));
  state.large = state.cursor;
  byId("file-name").textContent = TABLE.names[state.cursor];
  byId("facts").replaceChildren(...facts(state.cursor));
}

function showMoves() {
  const option = (cluster) => new Option(`Cluster ${cluster} ${work.clusterNames.get(cluster) ?? ""}`, cluster);
  byId("move").replaceChildren(new Option("Move to…", ""), ...CLUSTERS.map(option));
  byId("move").hidden = !CLUSTERS.length;
}

function showAll() {
  grid.show(sections());
  byId("empty").hidden = grid.rows.length > 0;
  byId("undo").disabled = !work.steps.length;
  byId("redo").disabled = !work.undone.length;
  showViews();
  showClasses();
  showMoves();
  showSelection();
}

function notify(text) {
  clearTimeout(notify.timer);
  Object.assign(byId("notice"), { textContent: text, hidden: false });
  notify.timer = setTimeout(() => (byId("notice").hidden = true), NOTICE_MS);
}

// ---------------------------------------------------------------- moving and selecting

function select(rows, cursor = rows[0]) {
  state.selected = new Set(rows);
  state.cursor = state.anchor = cursor;
  if (cursor === undefined) closeViewer();
  showSelection();
}

function goTo(row) {
  select(row === undefined ? [] : [row]);
  grid.reveal(row);
}

function extendTo(row) {
  state.selected = new Set(grid.between(state.anchor ?? row, row));
  state.anchor ??= row;
  state.cursor = row;
  showSelection();
}

function toggle(row) {
  if (!state.selected.delete(row)) state.selected.add(row);
  select([...state.selected], row);
}

function walk(places, extending) {
  const row = grid.beside(state.cursor, places);
  if (row === undefined) return;
  if (extending && state.large === undefined) extendTo(row);
  else select([row]);
  grid.reveal(row);
}

function openView(view) {
  state.view = view;
  history.replaceState(null, "", `#${view.id}`);
  byId("grid").scrollTop = 0;
  showAll();
  // Only the list to label starts with a selection, so that a key labels at once.
  goTo(view.id === "to-label" ? grid.rows.find((row) => !work.label(row)) : undefined);
}

function openViewer(row = state.cursor ?? grid.rows[0]) {
  if (row === undefined) return;
  byId("viewer").hidden = false;
  state.large = null;
  select([row]);
}

function closeViewer() {
  byId("viewer").hidden = true;
  state.large = undefined;
  showSelection();
}

// ---------------------------------------------------------------- changing labels

function take(step) {
  work.add(step);
  showAll();
  if (!work.isStored) notify("This browser cannot keep your work across a reload. Save before you leave.");
}

// Change these rows, and go on to the image after the selection.
function change(rows, step) {
  const last = grid.rows.findLastIndex((row) => state.selected.has(row));
  const next = grid.rows[last + 1];
  if (rows.length) take({ ...step, gaps: toGaps(rows) });
  goTo(next);
  if (state.view.id === "to-label" && !state.view.badge() && work.isStored) notify("All are labelled. Now press Save.");
}

function label(name) {
  byId("class-name").value = "";
  byId("grid").focus();
  if (state.selected.size) return change([...state.selected], { kind: "label", name });
  if (name && !work.classes.includes(name)) return take({ kind: "add class", name });
  showClasses();
  notify("Select an image first.");
}

function accept() {
  if (!TABLE.label || !state.selected.size) return;
  const rows = [...state.selected].filter((row) => !isHeldOut(row));
  if (rows.length < state.selected.size) notify("Held-out images measure the model, so label those yourself.");
  change(rows, { kind: "accept" });
}

function rename(from, typed) {
  const name = tidy(typed);
  if (name && name !== from) take({ kind: "rename", from, name });
  else showAll();
}

function retrace(step) {
  showAll();
  const changed = new Set(fromGaps(step?.gaps ?? []));
  const rows = grid.rows.filter((row) => changed.has(row)); // a key must never label what cannot be seen
  select(rows);
  grid.reveal(rows[0]);
}

function download(name, csv) {
  element("a", { href: URL.createObjectURL(new Blob([csv], { type: "text/csv" })), download: name }).click();
}

function save() {
  document.activeElement.blur(); // a name that is still being typed counts
  state.savedCsv = work.csv();
  download(TABLE.saveAs, state.savedCsv);
  byId("names-note").hidden = !work.clusterNames.size;
  byId("saved-title").textContent = `Saved ${counted(work.labelled().length, "label")}`;
  byId("saved").showModal();
}

// ---------------------------------------------------------------- clicks

function clickTile(event, row) {
  if (event.target.matches(".zoom")) openViewer(row);
  else if (event.shiftKey) extendTo(row);
  else if (event.ctrlKey || event.metaKey || event.target.matches(".tick")) toggle(row);
  else select([row]);
}

function clickHeading(event, section) {
  if (event.target.matches(".select-all")) {
    grid.unfolded.add(section.key); // nothing is labelled that cannot be seen
    select(section.rows);
  } else if (event.target.matches(".fold")) {
    if (!grid.unfolded.delete(section.key)) grid.unfolded.add(section.key);
    select([]);
  } else return;
  showAll();
}

byId("grid").onclick = (event) => {
  const tile = event.target.closest(".tile");
  const heading = event.target.closest(".heading");
  if (tile) clickTile(event, Number(tile.dataset.row));
  if (heading) clickHeading(event, heading.section);
};

byId("grid").ondblclick = (event) => {
  const tile = event.target.closest(".tile");
  if (tile && !event.target.matches(".tick")) openViewer(Number(tile.dataset.row));
};

byId("grid").onchange = ({ target }) => {
  const { section } = target.closest(".heading");
  if ("cluster" in section) take({ kind: "name cluster", cluster: section.cluster, name: tidy(target.value) });
  else rename(section.name, target.value);
};

byId("classes").onclick = ({ target }) => {
  const item = target.closest(".class-item");
  if (target.closest(".class")) label(item.name);
  if (!target.closest(".rename")) return;
  const input = element("input", { value: item.name, ariaLabel: `New name for ${item.name}` });
  input.onblur = () => {
    input.onblur = null; // removing the input blurs it again
    rename(item.name, input.value);
  };
  item.replaceChildren(input);
  input.focus();
  input.select();
};

byId("find-class").onsubmit = (event) => {
  event.preventDefault();
  const typed = tidy(byId("class-name").value);
  if (typed) label(matchingClasses(typed)[0] ?? typed);
};

byId("move").onchange = ({ target }) => {
  byId("grid").focus();
  change([...state.selected], { kind: "move", cluster: Number(target.value) });
};

byId("reverse").onclick = () => {
  state.reversed = !state.reversed;
  openView(state.view);
};

byId("class-name").oninput = showClasses;
byId("search").oninput = () => openView(state.view);
byId("undo").onclick = () => retrace(work.undo());
byId("redo").onclick = () => retrace(work.redo());
byId("save").onclick = save;
byId("save-names").onclick = () => download("cluster-names.csv", work.clusterNamesCsv(CLUSTERS));
byId("accept").onclick = accept;
byId("unlabel").onclick = () => label("");
byId("deselect").onclick = () => select([]);
byId("previous").onclick = () => walk(-1);
byId("next").onclick = () => walk(1);
byId("close").onclick = closeViewer;
byId("copy").onclick = () => navigator.clipboard.writeText(TABLE.nextCommand);

// After a click with the mouse, Enter and Space belong to the images again, not to the button.
document.addEventListener("click", (event) => {
  if (event.detail && document.activeElement.matches("button") && !byId("saved").open) byId("grid").focus();
});

// ---------------------------------------------------------------- keys

// Each gives what the key does, or nothing if the browser should have it.
function controlKey({ key, shiftKey }) {
  return {
    a: () => state.large === undefined && select(grid.rows),
    s: save,
    y: () => retrace(work.redo()),
    z: () => retrace(shiftKey ? work.redo() : work.undo()),
  }[key.toLowerCase()];
}

function plainKey({ key, shiftKey }) {
  const [name] = [...classKeys()].find(([, own]) => own === key) ?? [];
  if (name) return () => label(name);
  const line = state.large === undefined ? grid.columns : 1;
  return {
    ArrowLeft: () => walk(-1, shiftKey),
    ArrowRight: () => walk(1, shiftKey),
    ArrowUp: () => walk(-line, shiftKey),
    ArrowDown: () => walk(line, shiftKey),
    Enter: accept,
    Delete: () => label(""),
    Backspace: () => label(""),
    Escape: () => (state.large === undefined ? select([]) : closeViewer()),
    "/": () => byId("class-name").focus(),
    " ": () => (state.large === undefined ? openViewer() : closeViewer()),
  }[key];
}

function inputKey({ key, target, ctrlKey, metaKey, shiftKey }) {
  const isClassBox = target === byId("class-name");
  if ((ctrlKey || metaKey) && key === "s") return save;
  if (key === "Enter" && isClassBox && shiftKey && tidy(target.value)) return () => label(tidy(target.value));
  if (key === "Enter" && !isClassBox) return () => byId("grid").focus();
  if (key !== "Escape" || target === byId("search")) return;
  return () => {
    const heading = target.closest(".heading")?.section;
    target.value = heading ? groupName(heading) : (target.closest(".class-item")?.name ?? "");
    byId("grid").focus();
    showAll();
  };
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (byId("saved").open || event.isComposing || event.altKey || target.matches("select")) return;
  if (target.matches("button") && (key === "Enter" || key === " ")) return;
  const isControl = event.ctrlKey || event.metaKey;
  const meaning = target.matches("input") ? inputKey : isControl ? controlKey : plainKey;
  const action = meaning(event);
  if (action) {
    event.preventDefault();
    action();
  } else if (meaning === plainKey && key.length === 1) {
    byId("class-name").focus(); // the letter then lands there
  }
});

// ---------------------------------------------------------------- the start

// Another tab of this page has changed the work.
addEventListener("storage", ({ key }) => {
  if (key !== work.key) return;
  work.load();
  showAll();
});

addEventListener("beforeunload", (event) => {
  if (!work.isStored && work.csv() !== state.savedCsv) event.preventDefault();
});

document.title = `${TABLE.title}: review`;
byId("title").textContent = TABLE.title;
byId("views").append(...VIEWS.map((view) => element("button", { onclick: () => openView(view) })));
byId("saved-name").textContent = TABLE.saveAs;
byId("command").textContent = TABLE.nextCommand;
document.querySelectorAll(".needs-answers").forEach((node) => (node.hidden = !TABLE.label));
openView(state.view);
byId("grid").focus();
