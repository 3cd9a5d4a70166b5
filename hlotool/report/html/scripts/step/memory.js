// The peak of HBM: when it comes, and the buffers that are alive then.

addView("memory", "Memory", (view) => {
  const kinds = data.memory.kinds.filter(([, bytes]) => bytes);
  const peak = nodes[data.memory.peakNode];
  const key = legend([["hbm", "in use"], ["text", "the peak", `${bytesText(summary.peakBytes)} of ${bytesText(summary.capacity)} usable`]]);
  view.element.append(
    card("HBM over time", "It pans and zooms with the timeline. Trips that are too thin to draw show their peak.", el("div.toolbar", key, TimeView.buttons())),
    card(`At the peak: ${bytesText(summary.peakBytes)}`, peak && ["During ", opLink(peak), ". The same buffer of each layer is one row."],
      stackedBar(kinds),
      legend(kinds.map(([kind, bytes]) => [kind, kind, bytesText(bytes)])),
      bufferTable().element),
  );
  view.keys = addHbmCurve(view.element.firstChild, 190).keys();
});

function bufferTable() {
  const rows = data.memory.buffers.map((alike) => foldedRow(alike.map(([index, stack, name, shape, kind, bytes, padding]) => (
    { node: nodes[index], line: stacks[stack][0], name: texts[name], shape: texts[shape], kind: texts[kind], bytes, padding }
  )), ["bytes", "padding"], "name"));
  return new Table([
    { title: "What", wide: true, key: (row) => row.name, cell: (row) => [el("span.code", row.name), timesBadge(row), row.line && el("div", lineLink(row.line))] },
    numberColumn("Size", (row) => row.bytes, bytesText),
    numberColumn("Share", (row) => row.bytes / summary.peakBytes, percentText, { optional: true }),
    numberColumn("Padding", (row) => row.padding, bytesText),
    { title: "Kind", key: (row) => row.kind, cell: (row) => el("span.whole", swatch(row.kind), row.kind) },
    { title: "Shape", cell: (row) => el("span.code.whole", row.shape) },
    { title: "Held by", optional: true, cell: (row) => row.node && opLink(row.node) },
  ], rows, { sortBy: "Size" });
}
