// HBM in use over the step.

function addHbmCurve(parent, height) {
  let columns = [];
  const curve = new TimeView(height, "HBM in use over the step", (context, x) => {
    columns = mostBytesByColumn(x);
    drawHbm(context, x, columns, height);
  });
  parent.append(curve.element);
  curve.start(({ offsetX }) => {
    const bytes = columns[Math.floor(offsetX)];
    return bytes && [`${bytesText(bytes)} of HBM in use`, `at ${secondsText(curve.x.invert(offsetX))}`];
  });
  return curve;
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

function drawHbm(context, x, columns, height) {
  const [left, right] = x.range();
  // The capacity is drawn only where that leaves the curve tall enough to read.
  const showsCapacity = summary.capacity < 2.5 * summary.peakBytes;
  const top = 1.18 * Math.max(summary.peakBytes, showsCapacity ? summary.capacity : 1);
  const [size, unit] = unitFor(top, BYTE_UNITS) ?? [1, "B"];
  const y = d3.scaleLinear([0, top], [height, 0]);
  const rule = (bytes, name) => {
    context.fillStyle = paint(name);
    context.fillRect(left, Math.round(y(bytes)), right - left, 1);
  };
  context.textAlign = "left";
  context.fillStyle = paint("text");
  context.fillText("HBM", 0, height / 2);
  context.textAlign = "right";
  for (const tick of d3.ticks(0, top / size / 1.1, height / 50).slice(1)) {
    rule(tick * size, "line");
    context.fillStyle = paint("muted");
    context.fillText(`${tick} ${unit}`, left - 8, y(tick * size));
  }
  const outline = d3.area().x((column) => column).y0(height).y1((column) => y(columns[column])).context(context);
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
