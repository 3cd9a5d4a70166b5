// The ops that changed. The same change in each layer is one row.

addView("changes", "Changes", (view) => {
  const changes = data.changes.map((change) => ({
    ...change,
    names: [change.before, change.after].filter((side) => side.length),
    before: change.before_seconds,
    after: change.after_seconds,
    delta: deltaOf(change.before_seconds, change.after_seconds),
    title: `${change.kind}: ${change.family}, ${data.phaseTitles[change.phase]}`,
  }));
  const folded = (list) => d3.groups(list, (each) => [each.title, each.source, each.details].join()).map(([, alike]) => foldedRow(alike, ["before", "after", "delta"]));
  const names = (side, index) => [index > 0 && "\u2192", firstFew(side, 2, (name) => el("span.code", name))];
  const table = new Table([
    { title: "What", wide: true, key: (row) => row.title, cell: (row) => [row.title, timesBadge(row), el("div.muted", row.details.join("; "))] },
    { title: "Source", key: (row) => row.source ?? "", cell: (row) => el("span.code.whole", { title: row.source ?? "" }, fileAndLine(row.source ?? "")) },
    { title: "Ops", optional: true, cell: (row) => !row.children && el("div.links.muted", row.names.map(names)) },
    ...deltaColumns(folded(changes)),
  ], [], { sortBy: "Change" });
  const search = searchBox("q", "Search kinds, names and sources");
  const count = el("span.muted.count", { role: "status" });
  view.element.append(card("Changes", `Times are per step, and the changes add up to the step's. ${plural(data.unchanged_ops, "op")} stayed the same.`,
    el("div.toolbar", search, count), table.element));
  view.keys = { "/": () => search.focus() };
  store.watch(["q"], ({ q }) => {
    const found = searched(changes, q, (change) => [change.title, change.source, change.details, change.names]);
    table.show(folded(found));
    count.textContent = `${plural(found.length, "change")}: ${signed(d3.sum(found, (change) => change.delta), secondsText)}`;
  });
});
