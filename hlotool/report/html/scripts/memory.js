// HBM in use over the step, and the buffers that are alive at the peak.

const MEMORY_HEIGHT = 190;

function showMemory() {
  let columns = [];
  const view = new TimeView(MEMORY_HEIGHT, "HBM in use over the step", (context, x) => {
    columns = mostBytesByColumn(x);
    drawMemory(context, x, columns);
  });
  view.canvas.onpointermove = (event) => {
    const bytes = columns[Math.floor(event.offsetX)];
    tooltip(event, bytes ? [bytesText(bytes), `at ${secondsText(view.x.invert(event.offsetX))}`] : null);
  };
  view.canvas.onpointerleave = (event) => tooltip(event, null);
  const kinds = data.memory.kinds.filter(([, bytes]) => bytes);
  const peak = nodes[data.memory.peakNode];
  section("memory").append(
    el("div.toolbar", legend([["hbm", "in use"], ["text", "the peak", `${bytesText(summary.peakBytes)} of ${bytesText(summary.capacity)}`]]), view.buttons()),
    view.element,
    el("h3", `At the peak: ${bytesText(summary.peakBytes)}`, peak && [", during ", opLink(peak)]),
    stackedBar(kinds),
    legend(kinds.map(([kind, bytes]) => [kind, kind, bytesText(bytes)])),
    bufferTable().element,
  );
  view.fit();
  events.on("redraw.memory", () => view.fit());
}

function mostBytesByColumn(x) {
  const [left, right] = x.range();
  const columns = new Float64Array(right);
  const raise = (start, end, bytes) => {
    if (x(end) < left || x(start) > right + 1) return;
    const first = Math.min(Math.floor(Math.max(x(start), left)), right - 1);
    const last = Math.max(first, Math.min(Math.floor(x(end)), right) - 1);
    for (let column = first; column <= last; column++) columns[column] = Math.max(columns[column], bytes);
  };
  walkSheets(x, {
    sheet: (sheet, start) => {
      // A loop's own figure is its peak; its body tells how that varies.
      const nestEnds = new Map(sheet.nests.map((nest) => [nest.start, nest.start + nest.seconds]));
      sheet.hbm.forEach(([time, bytes], index) => {
        const end = sheet.hbm[index + 1]?.[0] ?? sheet.seconds;
        let from = time;
        while (from < end && nestEnds.get(from) > from) from = nestEnds.get(from);
        if (from < end || from === time) raise(start + from, start + end, bytes);
      });
    },
    folded: (nest, start) => raise(start, start + nest.seconds, nest.body.peak),
  });
  return columns;
}

function drawMemory(context, x, columns) {
  const [left, right] = x.range();
  // The capacity is drawn only where that leaves the curve tall enough to read.
  const showsCapacity = summary.capacity < 2.5 * summary.peakBytes;
  const top = 1.12 * Math.max(summary.peakBytes, showsCapacity ? summary.capacity : 1);
  const [size, unit] = unitFor(top, BYTE_UNITS) ?? [1, "B"];
  const y = d3.scaleLinear([0, top], [MEMORY_HEIGHT, 0]);
  const rule = (bytes, name) => {
    context.fillStyle = paint(name);
    context.fillRect(left, Math.round(y(bytes)), right - left, 1);
  };
  context.textAlign = "right";
  for (const tick of d3.ticks(0, top / size / 1.1, 4).slice(1)) {
    rule(tick * size, "line");
    context.fillStyle = paint("muted");
    context.fillText(`${tick} ${unit}`, left - 8, y(tick * size));
  }
  const outline = d3.area().x((column) => column).y0(MEMORY_HEIGHT).y1((column) => y(columns[column])).context(context);
  context.fillStyle = context.strokeStyle = paint("hbm");
  context.globalAlpha = 0.3;
  context.beginPath();
  outline(d3.range(left, right));
  context.fill();
  context.globalAlpha = 1;
  context.beginPath();
  outline.lineY1()(d3.range(left, right));
  context.stroke();
  if (showsCapacity) {
    rule(summary.capacity, "bad");
    context.fillText(`capacity, ${bytesText(summary.capacity)}`, right - 4, y(summary.capacity) - 8);
  }
  const peakColumn = columns.indexOf(summary.peakBytes);
  if (peakColumn >= left) {
    context.fillStyle = paint("text");
    context.beginPath();
    context.arc(peakColumn, y(summary.peakBytes), 3.5, 0, 2 * Math.PI);
    context.fill();
  }
}

function bufferTable() {
  const buffers = data.memory.buffers.map(([index, name, opName, shape, kind, bytes, padding]) => (
    { node: nodes[index], name: texts[name], opName: texts[opName], shape: texts[shape], kind, bytes, padding }
  ));
  return new Table([
    { title: "Buffer", width: 270, key: (b) => b.name, hover: (b) => b.name, cell: (b) => (b.node ? opLink(b.node, 33) : el("span.code", b.name)) },
    numberColumn("Size", (b) => b.bytes, bytesText),
    numberColumn("Padding", (b) => b.padding, bytesText),
    { title: "Kind", width: 110, key: (b) => b.kind, cell: (b) => [swatch(b.kind), b.kind] },
    { title: "Shape", width: 230, cell: (b) => el("span.code", b.shape) },
    { title: "Name in JAX", hover: (b) => b.opName, cell: (b) => el("span.muted", b.opName.split("/").slice(-3).join("/")) },
  ], buffers, { pageSize: 8, sortBy: "Size" });
}
