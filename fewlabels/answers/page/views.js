// The views. Each gives sections: its rows, and for a group the class's `name` or the `cluster`.

const IS_AUDIT = TABLE.saveAs === "checked.csv";

function once(make) {
  let value;
  return () => (value ??= make());
}

const highestFirst = (score) => (score ? [...ROWS].sort((a, b) => score[b] - score[a]) : ROWS);
const surestFirst = once(() => highestFirst(TABLE.confidence));
const leastSureFirst = once(() => [...surestFirst()].reverse());
const mostNovelFirst = once(() => highestFirst(TABLE.novelty));
const suspects = once(() => surestFirst().filter((row) => TABLE.suspect[row]));
const CLUSTERS = [...new Set(TABLE.cluster)].sort((a, b) => a - b);

function grouped(keys, keyOf, reversed) {
  const groups = new Map(keys.map((key) => [key, []]));
  for (const row of reversed ? leastSureFirst() : surestFirst()) groups.get(keyOf(row)).push(row);
  return [...groups];
}

const VIEWS = [
  {
    id: "to-label",
    title: IS_AUDIT ? "To check" : "To label",
    hint: IS_AUDIT
      ? "A random sample, without the model's answers. Label every one: skipping the hard ones would flatter the model."
      : "These teach the model most. Start at the top, and stop when you like.",
    exists: TABLE.toLabel.length > 0,
    badge: () => TABLE.toLabel.filter((row) => !work.label(row)).length,
    sections: () => [{ rows: TABLE.toLabel }],
  },
  {
    id: "clusters",
    title: "Clusters",
    hint: "Name a cluster to label all of it. Label a stray by itself, or move it.",
    exists: Boolean(TABLE.cluster),
    hasGroups: true,
    sections: (reversed) =>
      grouped(CLUSTERS, (row) => work.cluster[row], reversed).map(([cluster, rows]) => ({ cluster, rows })),
  },
  {
    id: "classes",
    title: "Classes",
    hint: TABLE.label ? "Your labels are in colour. The others are the model's answers." : "The images by label.",
    exists: true,
    hasGroups: true,
    sections: (reversed) =>
      grouped([...work.classes, ""], (row) => work.label(row) || work.answer[row], reversed).map(([name, rows]) => ({
        name,
        rows,
      })),
  },
  {
    id: "least-sure",
    title: "Least sure",
    hint: "The model's least confident answers come first.",
    exists: Boolean(TABLE.confidence),
    sections: () => [{ rows: leastSureFirst() }],
  },
  {
    id: "most-novel",
    title: "Most novel",
    hint: "The images least like the others come first. Look for a class that is missing.",
    exists: Boolean(TABLE.novelty),
    sections: () => [{ rows: mostNovelFirst() }],
  },
  {
    id: "suspect",
    title: "Suspect",
    hint: "Labels of yours that may be wrong, with the model's answer on each.",
    exists: Boolean(TABLE.suspect),
    badge: () => suspects().length,
    sections: () => [{ rows: suspects() }],
  },
].filter((view) => view.exists);
