// The op table: sortable, searchable, and narrowed by the other sections.

function showOps() {
  const table = new Table([
    { title: "Op", key: (op) => op.node.name, hover: (op) => op.node.name, cell: (op) => opLink(op.node, 29) },
    numberColumn("In step", (op) => op.stepSeconds, secondsText, 84),
    numberColumn("Share", (op) => op.stepSeconds, shareText, 70),
    numberColumn("Runs", (op) => op.runs, countText, 80),
    numberColumn("Each", (op) => op.seconds, secondsText, 80),
    numberColumn("Exposed", (op) => op.exposedSeconds, secondsText),
    numberColumn("Matmul", (op) => op.matmulFlops, flopsText, 104),
    numberColumn("HBM", (op) => op.hbmBytes, bytesText, 84),
    { title: "On", width: 108, key: (op) => op.resource, cell: (op) => [swatch(op.resource), op.resource] },
    { title: "Phase", width: 116, key: (op) => op.phase, cell: (op) => op.phase },
    { title: "Source", width: 190, key: (op) => fileAndLine(op.source), hover: (op) => op.source, cell: (op) => clipped(fileAndLine(op.source), 25) },
  ], ops, { sortBy: "In step" });

  let within = null;
  const search = el("input", { type: "search", placeholder: "Search names, shapes, scopes and sources", ariaLabel: "Search the ops" });
  const clear = button("", () => narrow(null));
  const count = el("span.muted");
  const update = () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const rows = (within ?? ops).filter((op) => words.every((word) => searchText(op).includes(word)));
    count.textContent = `${plural(rows.length, "op")}, ${secondsText(d3.sum(rows, (op) => op.stepSeconds))} of the step`;
    table.show(rows);
  };
  const narrow = (label, chosen) => {
    within = chosen?.map((node) => node.op).filter(Boolean);
    clear.hidden = !within;
    clear.textContent = `Only ${clipped(label ?? "", 60)} \u00d7`;
    search.value = "";
    update();
  };
  search.oninput = update;
  narrow(null);
  section("ops").append(el("div.toolbar", search, clear, count), table.element);
  events.on("filter.ops", (label, chosen) => {
    narrow(label, chosen);
    section("ops").scrollIntoView();
  });
}

function searchText(op) {
  const { name, opcode, shape } = op.node;
  op.searchText ??= [name, opcode, shape, op.contents, op.opName, op.source, op.resource, op.phase].join(" ").toLowerCase();
  return op.searchText;
}
