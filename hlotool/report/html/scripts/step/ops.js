// The op table: sortable, searchable, and narrowed by the other views. The same op of each layer is one row.

addView("ops", "Ops", (view) => {
  const { bandwidth, ceilings } = data.roofline;
  const ofPeak = (title, amount, peak, hint) => numberColumn(title, (op) => op[amount] / (op.seconds * peak || Infinity), percentText, { hint, optional: true });
  const table = new Table([
    { title: "Op", key: (op) => op.node.name, cell: opCell },
    { title: "Source", optional: true, key: (op) => lineText(op.node.stack[0]) + op.scope, cell: (op) => [lineLink(op.node.stack[0]), el("div.muted", op.scope)] },
    numberColumn("Per step", (op) => op.stepSeconds, secondsText, { hint: "Its time on the TensorCore and any wait for it, over all runs" }),
    numberColumn("Share", (op) => op.stepSeconds, shareText),
    numberColumn("Runs", (op) => op.runs, countText),
    numberColumn("Per run", (op) => op.seconds, secondsText),
    numberColumn("Waits", (op) => op.exposedSeconds, secondsText, { optional: true, hint: "Per step" }),
    ofPeak("MXU use", "matmulFlops", ceilings[0][1], "Matmul FLOPs a second, of the published bf16 peak"),
    ofPeak("HBM use", "hbmBytes", bandwidth, "HBM traffic a second, of the published bandwidth"),
    { title: "Limit", key: (op) => op.resource, cell: (op) => op.resource && el("span.whole", swatch(op.resource), op.resource) },
  ], [], { sortBy: "Per step" });

  const search = searchBox("q", "Search names, kinds, shapes, scopes and sources");
  const clear = button("", () => {
    store.go({ only: "" });
    search.focus();
  });
  const count = el("span.muted.count", { role: "status" });
  view.element.append(card("Ops", "The same op of each layer is one row, which opens. Click a heading to sort, or a name for details.",
    el("div.toolbar", search, clear, count), table.element));
  view.keys = { "/": () => search.focus() };
  store.watch(["q", "only"], ({ q, only }) => {
    const selection = selections.get(only);
    const found = searched(selection?.list().map((node) => node.op ?? timelessOp(node)) ?? ops, q, opWords);
    const seconds = d3.sum(found, (op) => op.stepSeconds);
    clear.hidden = !selection;
    clear.textContent = `Only ${selection?.label} \u00d7`;
    table.show(d3.groups(found, (op) => op.repeats ?? op).map(([, alike]) => opRow(alike)));
    count.textContent = `${plural(found.length, "op")} in ${plural(table.rows.length, "row")}: ${secondsText(seconds)}, ${shareText(seconds)} of the step`;
  });
});

/** A finding can name what takes no time, such as an argument. */
const timelessOp = (node) => ({ node, kind: node.opcode, scope: "", resource: "", stepSeconds: 0, runs: 0, seconds: 0, exposedSeconds: 0 });

function opCell(op) {
  const source = el("div.instead", lineLink(op.node.stack[0]), " ", el("span.muted", op.scope));
  return [opLink(op.node), timesBadge(op), el("div.muted", [op.kind, op.phase].filter(Boolean).join(", ")), source];
}

function opRow(alike) {
  const row = foldedRow(alike, ["stepSeconds", "exposedSeconds", "runs"], "scope");
  if (!row.children) return row;
  for (const field of ["seconds", "matmulFlops", "hbmBytes"]) row[field] = d3.sum(alike, (op) => op.runs * op[field]) / row.runs;
  return row;
}

function opWords(op) {
  const { name, opcode, shape, stack } = op.node;
  return [name, opcode, shape, stack[0]?.place, op.kind, op.part, op.scope, op.contents, op.opName, op.resource, RESOURCE_NAMES[op.resource], op.phase];
}
