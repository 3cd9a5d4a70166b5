// Two steps side by side: the totals, and where the difference lies.

const { before, after } = data;
const ROUNDING = 1e-9;

const toneOf = (delta) => (delta > 0 ? ".bad" : delta < 0 ? ".good" : ".muted");
const deltaOf = (old, now) => (Math.abs(now - old) <= ROUNDING * old ? 0 : now - old);

/** For rows that have `before`, `after` and `delta` in seconds. Gains lie to the left, and losses to the right. */
function deltaColumns(rows, hasSides = true) {
  const largest = d3.max(rows, (row) => Math.abs(row.delta)) || 1;
  const bar = ({ delta }) => {
    const width = 50 * Math.min(Math.abs(delta) / largest, 1);
    return el("div.diverging", el(`div${toneOf(delta)}`, { style: { width: `${width}%`, marginLeft: `${delta < 0 ? 50 - width : 50}%` } }));
  };
  return [
    ...(hasSides ? [numberColumn("Before", (row) => row.before, secondsText), numberColumn("After", (row) => row.after, secondsText)] : []),
    { title: "Change", number: true, key: (row) => Math.abs(row.delta), cell: ({ delta }) => el(`span${toneOf(delta)}`, delta ? signed(delta, secondsText) : "none") },
    { title: "", bar: true, cell: bar },
  ];
}

addView("overview", "Overview", (view) => {
  const total = (title, key, format) => {
    const delta = deltaOf(before[key], after[key]);
    const share = delta && before[key] ? `, ${signed(delta / before[key], percentText)}` : "";
    return figureCard(title, delta ? signed(delta, format) : "no change", `${format(before[key])} \u2192 ${format(after[key])}${share}`, toneOf(delta));
  };
  const doubt = Math.abs(data.delta_seconds) <= data.delta_error_seconds ? ": only a run can tell the two apart" : "";
  const sides = [["Before", before], ["After", after]];
  const longer = Math.max(before.seconds, after.seconds) || 1;
  const misfits = sides.filter(([, side]) => side.fit === "doesn't fit").map(([name, side]) => `${name}, it does not fit in ${bytesText(side.capacity)}.`);
  const places = (side) => Object.fromEntries(side.breakdown.map(([name, seconds]) => [data.places[name], seconds]));
  const kinds = Object.entries(data.by_family).map(([label, delta]) => ({ label, delta })).filter(({ delta }) => Math.abs(delta) > ROUNDING * longer);
  const kindLink = ({ label }) => button(label, () => store.go({ view: "changes", q: label }), ".link");
  view.element.append(
    el("h1", "What changed"),
    el("p.hint", sides.map(([name, side]) => `${name}: ${side.module}, ${side.stage}, on ${side.machine} \u00b7 `), "modelled, for one device and one step"),
    el("div.figures",
      total("Step time", "seconds", secondsText), total("Exposed collectives", "exposedSeconds", secondsText),
      total("Peak HBM", "peakBytes", bytesText), total("HBM traffic", "hbmBytes", bytesText), total("Matmul work", "matmulFlops", flopsText)),
    el("section",
      deltaOf(before.seconds, after.seconds) && el("p.hint", `The change in time may be off by ${secondsText(data.delta_error_seconds)}${doubt}.`),
      factList(sides.map(([name, side]) => [`${name}, ${secondsText(side.seconds)}`, stackedBar(d3.sort(side.breakdown, ([place]) => place), side.seconds / longer)])),
      legend([...new Set([...before.breakdown, ...after.breakdown].map(([name]) => name))].map((name) => [name, data.places[name]])),
      misfits.map((text) => el("p.bad", text)),
      noteList("Notes", data.notes.map(prose), true)),
    el("div.columns",
      comparison("By limit", places(before), places(after)),
      card("By kind of op", "", new Table([{ title: "", cell: kindLink }, ...deltaColumns(kinds, false)], kinds).element),
      comparison("By part of the model", before.parts, after.parts),
      comparison("By phase", before.phases, after.phases)),
  );
});

function comparison(title, old, now) {
  const rows = Object.keys({ ...old, ...now }).map((label) => (
    { label, before: old[label] ?? 0, after: now[label] ?? 0, delta: deltaOf(old[label] ?? 0, now[label] ?? 0) }
  ));
  return card(title, "", new Table([{ title: "", cell: (row) => row.label }, ...deltaColumns(rows)], rows, { sortBy: "Change" }).element);
}
