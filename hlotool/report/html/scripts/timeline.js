// The timeline: a lane for each resource, with the TensorCore's waits marked.

const RESOURCE_NAMES = {
  mxu: "matmul-bound", vpu: "vector-bound", hbm: "HBM-bound", wait: "exposed wait",
  ici: "ICI", dcn: "DCN", sparsecore: "SparseCore", dma: "prefetch", pcie: "PCIe",
};
const LANE_GAP = 6;
const THINNEST_BOX = 3;

function showTimeline() {
  const lanes = layOutLanes();
  let picture = null;
  let chosen = null;
  const view = new TimeView(d3.max(lanes.values(), (lane) => lane.top + lane.height), "The step's timeline", (context, x) => {
    picture = new TimelinePicture(lanes, x);
    picture.draw(context, chosen);
  });
  const used = new Set(step.busy.map(([lane, , resource]) => barColour(lane, resource)));
  const key = legend(Object.entries(RESOURCE_NAMES).filter(([name]) => used.has(name)));
  section("timeline").append(el("div.toolbar", key, view.buttons()), view.element);
  view.fit();

  const showAround = (start, seconds, margin) => view.show(start - margin * seconds, start + (1 + margin) * seconds);
  view.canvas.onpointermove = (event) => {
    const box = picture.boxAt(event.offsetX, event.offsetY);
    view.canvas.style.cursor = box ? "pointer" : "";
    tooltip(event, box && describeBox(box));
  };
  view.canvas.onpointerleave = (event) => tooltip(event, null);
  view.canvas.onclick = (event) => {
    const box = picture.boxAt(event.offsetX, event.offsetY);
    if (box?.bar) events.call("choose", null, box.bar.node);
    else if (box) {
      const period = box.nest.seconds / box.nest.trips;
      showAround(box.start + period * Math.floor((view.x.invert(event.offsetX) - box.start) / period), period, 0.03);
    }
  };
  events.on("redraw.timeline", () => view.fit());
  events.on("choose.timeline", (node) => { chosen = node; view.render(); });
  events.on("locate.timeline", (node) => {
    const run = firstRun(node);
    if (run) showAround(run.start, run.seconds, 2);
    section("timeline").scrollIntoView();
  });
  return view;
}

const barColour = (lane, resource) => (lane === "wait" ? "wait" : resource);

function layOutLanes() {
  const lanes = new Map();
  let top = 0;
  for (const [name, title] of Object.entries(data.laneTitles)) {
    const rows = step.rows[name] || Number(name === "tensorcore" || name === "wait");
    if (!rows) continue;
    const rowHeight = name === "tensorcore" ? 44 : Math.min(22, (name === "control" ? 110 : 66) / rows);
    lanes.set(name, { title, top, rowHeight, height: rows * rowHeight });
    top += rows * rowHeight + LANE_GAP;
  }
  return lanes;
}

/** What is in view: boxes for the wide, and for the thin, how much of each pixel column each colour covers. */
class TimelinePicture {
  constructor(lanes, x) {
    Object.assign(this, { lanes, x, boxes: [], coverage: new Map() });
    [this.left, this.right] = x.range();
    walkSheets(x, {
      sheet: (sheet, start, rows) => {
        for (const bar of sheet.bars) this.addBar(bar, start + bar.start, rows[bar.lane] + bar.row);
      },
      trips: (nest, trip, count, start, rows) => {
        const seconds = (nest.seconds * count) / nest.trips;
        const label = nest.label + (count > 1 ? ` \u00d7 ${countText(count)}` : nest.trips > 1 ? `, trip ${countText(trip + 1)} of ${countText(nest.trips)}` : "");
        const brief = count === 1 && nest.trips > 1 ? countText(trip + 1) : "";
        if (x(start + seconds) - x(start) >= 1) this.addBox("control", rows.control, start, seconds, { nest, label, brief, colour: "control" });
      },
      folded: (nest, start, rows) => {
        for (const [lane, row, resource, busy] of nest.body.busy) {
          this.cover(lane, rows[lane] + row, barColour(lane, resource), x(start), x(start + nest.seconds), (busy * nest.trips) / nest.seconds);
        }
      },
    });
  }

  addBar(bar, start, row) {
    const from = this.x(start);
    const to = this.x(start + bar.seconds);
    if (to < this.left || from > this.right) return;
    const colour = barColour(bar.lane, bar.resource);
    if (to - from < THINNEST_BOX) this.cover(bar.lane, row, colour, from, to, 1);
    else this.addBox(bar.lane, row, start, bar.seconds, { bar, colour, label: bar.node.name });
  }

  addBox(laneName, row, start, seconds, about) {
    const { top, rowHeight } = this.lanes.get(laneName);
    const from = Math.max(this.x(start), this.left);
    const width = Math.min(this.x(start + seconds), this.right) - from;
    if (width > 0) this.boxes.push({ from, width, top: top + row * rowHeight, height: rowHeight, start, seconds, ...about });
  }

  cover(lane, row, colour, from, to, share) {
    const key = `${lane} ${row}`;
    if (!this.coverage.has(key)) this.coverage.set(key, { lane, row, colours: {} });
    const columns = this.coverage.get(key).colours[colour] ??= new Float32Array(this.right);
    for (let column = Math.floor(Math.max(from, this.left)); column < Math.min(to, this.right); column++) {
      columns[column] += share * (Math.min(to, column + 1) - Math.max(from, column));
    }
  }

  boxAt(x, y) {
    return this.boxes.find((box) => x >= box.from && x <= box.from + box.width && y >= box.top && y < box.top + box.height);
  }

  draw(context, chosen) {
    const paints = Object.fromEntries([...Object.keys(RESOURCE_NAMES), "control", "band", "text"].map((name) => [name, paint(name)]));
    for (const { title, top, height } of this.lanes.values()) {
      context.fillStyle = paints.band;
      context.fillRect(this.left, top, this.right - this.left, height);
      context.fillStyle = paints.text;
      context.fillText(title, 0, top + height / 2);
    }
    for (const strip of this.coverage.values()) this.drawCoverage(context, strip, paints);
    for (const box of this.boxes) this.drawBox(context, box, paints, chosen);
  }

  drawCoverage(context, { lane, row, colours }, paints) {
    const { top, rowHeight } = this.lanes.get(lane);
    const filled = new Float32Array(this.right);
    for (const name of Object.keys(RESOURCE_NAMES)) {
      context.fillStyle = paints[name];
      colours[name]?.forEach((share, column) => {
        if (share < 0.002) return;
        filled[column] = Math.min(filled[column] + share, 1);
        // A wait stays visible, however short.
        const least = name === "wait" ? 1.5 : 0;
        context.fillRect(column, top + (row + 1) * rowHeight - Math.max(filled[column] * rowHeight, least), 1, Math.max(Math.min(share, 1) * rowHeight, least));
      });
    }
  }

  drawBox(context, box, paints, chosen) {
    const { from, top, width } = box;
    const height = box.height - (box.height > 6 && box.bar?.lane !== "tensorcore" ? 1 : 0);
    context.fillStyle = paints[box.colour];
    context.fillRect(from, top, Math.max(width - 0.6, 0.6), height);
    if (box.bar?.lane === "wait") {
      const core = this.lanes.get("tensorcore");
      context.globalAlpha = 0.22;
      context.fillRect(from, core.top, width - 0.6, top - core.top);
      context.globalAlpha = 1;
    }
    if (box.bar && box.bar.node === chosen) {
      context.strokeStyle = paints.text;
      context.lineWidth = 2;
      context.strokeRect(from + 1, top + 1, width - 2.6, height - 2);
    }
    const room = Math.floor((width - 5) / 6.6);
    const label = box.brief && room < box.label.length ? (room >= box.brief.length ? box.brief : "") : room > 5 ? clipped(box.label, room) : "";
    if (label && height >= 12) {
      context.fillStyle = "#fff";
      context.fillText(label, from + 3, top + height / 2 + 0.5, width - 5);
    }
  }
}

function describeBox({ bar, nest, label, start, seconds }) {
  const when = `${secondsText(seconds)}, from ${secondsText(start)}`;
  if (nest) return [label, when, nest.trips > 1 && `${secondsText(nest.seconds / nest.trips)} a trip`];
  const op = bar.node.op;
  return [
    bar.lane === "wait" ? `Waiting for ${label}` : label,
    when,
    `${op.transfer?.[0] ?? bar.node.opcode}, ${RESOURCE_NAMES[bar.resource]}, ${op.phase}`,
    clipped(bareShape(bar.node.shape), 100),
    fileAndLine(op.source),
  ];
}

/** When an instruction first runs, or null. */
function firstRun(node, sheet = step, seen = new Set()) {
  if (seen.has(sheet)) return null;
  seen.add(sheet);
  const own = sheet.bars.find((bar) => bar.node === node) ?? sheet.nests.findLast((nest) => nest.node === node);
  if (own) return own;
  for (const nest of sheet.nests) {
    const inner = firstRun(node, nest.body, seen);
    if (inner) return { start: nest.start + inner.start, seconds: inner.seconds };
  }
  return null;
}
