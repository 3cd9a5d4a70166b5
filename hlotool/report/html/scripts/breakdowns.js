// Time by phase, by layer (a tree) and by source line.

const OPEN_SHARE = 0.2;
const OPEN_ROWS = 16;

function showBreakdowns() {
  const phaseName = (phase) => (phase === "other" ? "optimizer and other" : phase);
  section("breakdowns").append(
    el("div", { id: "by-phase" },
      stackedBar(data.phases.map((total) => [total.label, total.seconds])),
      legend(data.phases.map(({ label, seconds }) => [label, phaseName(label), `${secondsText(seconds)}, ${shareText(seconds)}`]))),
    el("div", { id: "by-layer" }, el("h3", "By layer"), layerTable().element),
    el("div", { id: "by-source" }, el("h3", "By source line"), sourceTable().element),
  );
}

const nodesOf = (total) => [...total.nodes.map((index) => nodes[index]), ...total.children.flatMap(nodesOf)];

function totalColumns(all) {
  const longest = d3.max(all, (total) => total.seconds);
  return [
    { title: "In step", width: 84, number: true, cell: (total) => secondsText(total.seconds) },
    { title: "Share", width: 66, number: true, cell: (total) => shareText(total.seconds) },
    { title: "By phase", width: 240, cell: (total) => stackedBar(Object.entries(total.phases), total.seconds / longest) },
    {
      title: "Repeats", width: 170, number: true,
      hover: () => "How often nearly all of it runs, and the time of one run: for scanned layers, of one layer",
      cell: (total) => total.runs > 1 && `${countText(total.runs)} \u00d7 ${secondsText(total.each)}`,
    },
    {
      title: "Ops", width: 66, number: true,
      cell: (total) => button(countText(nodesOf(total).length), () => events.call("filter", null, total.label, nodesOf(total)), ".plain.link"),
    },
  ];
}

function sourceTable() {
  const line = { title: "Line", hover: (total) => total.label, cell: (total) => el("span.code", fileAndLine(total.label)) };
  return new Table([line, ...totalColumns(data.sources)], data.sources, { pageSize: 8 });
}

/** The rows of the tree that are in view. */
function layerRows(totals, depth = 0) {
  return totals.flatMap((total) => {
    total.depth = depth;
    return [total, ...(total.isOpen ? layerRows(total.children, depth + 1) : [])];
  });
}

/** Beyond the weighty children of a scope, the small ones share a row that opens. */
function withSmallOnesGathered(totals) {
  for (const total of totals) total.children = withSmallOnesGathered(total.children);
  const kept = totals.filter((total, rank) => !rank || total.seconds >= summary.seconds / 40 || total.seconds >= totals[0].seconds / 4);
  const children = totals.slice(kept.length);
  if (children.length < 2) return totals;
  const phases = data.phases.map(({ label }) => [label, d3.sum(children, (total) => total.phases[label])]);
  const seconds = d3.sum(children, (total) => total.seconds);
  return [...kept, { label: `${countText(children.length)} smaller`, seconds, phases: Object.fromEntries(phases), runs: 1, nodes: [], children }];
}

function layerTable() {
  const roots = withSmallOnesGathered(data.layers);
  for (let level = roots; level.length; level = level.filter((total) => total.isOpen).flatMap((total) => total.children)) {
    for (const total of level) {
      total.isOpen = total.seconds >= OPEN_SHARE * summary.seconds && (level === roots || layerRows(roots).length < OPEN_ROWS);
    }
  }
  const toggle = (total) => {
    total.isOpen = !total.isOpen;
    table.show(layerRows(roots), table.shown);
  };
  const cell = (total) => {
    const label = [el("span.twisty", total.children.length > 0 && (total.isOpen ? "\u25be" : "\u25b8")), total.label];
    const name = total.children.length ? button(label, () => toggle(total), ".plain") : el("span", label);
    name.style.marginLeft = `${16 * total.depth}px`;
    if (total.children.length) name.ariaExpanded = Boolean(total.isOpen);
    return name;
  };
  const table = new Table([{ title: "Scope", hover: (total) => total.label, cell }, ...totalColumns(roots)], layerRows(roots), { pageSize: 60 });
  return table;
}
