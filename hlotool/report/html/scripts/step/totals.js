// Tables of the step's time, split by phase. Each adds up to the step.

const nodesOf = (total) => [...nodesAt(total.nodes), ...total.children.flatMap(nodesOf)];

function addTotals(prefix, totals) {
  totals.forEach((total, index) => {
    total.key = addSelection(`${prefix}.${index}`, total.label, () => nodesOf(total));
    addTotals(total.key, total.children);
  });
}
for (const name of ["parts", "kinds", "layers"]) addTotals(name, data[name]);
for (const { label, nodes: indices } of data.parts) for (const node of nodesAt(indices)) node.op.part = label === data.unnamedPart ? "" : label;

function phaseLegend() {
  return legend(data.phases.map(({ label, seconds }) => [label, data.phaseTitles[label], `${secondsText(seconds)}, ${shareText(seconds)}`]));
}

/** For rows that have `seconds` and `phases`. */
function timeColumns(rows, title = "Per step") {
  const longest = d3.max(rows, (row) => row.seconds) || 1;
  return [
    numberColumn(title, (row) => row.seconds, secondsText),
    numberColumn("Share", (row) => row.seconds, shareText),
    { title: "By phase", bar: true, cell: (row) => stackedBar(Object.entries(row.phases), row.seconds / longest) },
  ];
}

const phaseColumns = () => (data.phases.length < 2 ? [] : data.phases.map(({ label }) => (
  numberColumn(data.phaseTitles[label].replace(/^./, (first) => first.toUpperCase()), (total) => total.phases[label], secondsText)
)));

function totalsTable(title, totals, moreColumns) {
  return new Table([
    { title, key: (total) => total.label, cell: (total) => total.label },
    // Where the phases have columns, their bar can go.
    ...timeColumns(totals).map((column) => ({ ...column, optional: column.bar && moreColumns.length > 1 })),
    ...moreColumns,
    { title: "Ops", number: true, cell: (total) => total.key && selectionLink(total.key) },
  ], totals, { pageSize: 60 }).element;
}
