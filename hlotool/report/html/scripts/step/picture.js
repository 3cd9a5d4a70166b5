// The timeline's lanes, painted for the stretch that is in view.

const LANE_GAP = 6;
const THINNEST_BOX = 3;
/** Lanes that say what the TensorCore is at, each with its title and the label of an instruction. */
const LABEL_LANES = {
  part: ["Part of model", (node) => node.op?.part],
  scope: ["Scope or line", (node) => node.op?.scope || lineText(node.stack[0])],
};

const barColour = (lane, resource) => (lane === "wait" ? "wait" : resource);

function layOutLanes() {
  const lanes = new Map();
  let top = 0;
  const [control, ...others] = Object.entries(data.laneTitles);
  const labelled = Object.entries(LABEL_LANES).filter(([, [, labelOf]]) => ops.some((op) => labelOf(op.node)));
  for (const [name, title] of [control, ...labelled.map(([lane, [words]]) => [lane, words]), ...others]) {
    const rows = step.rows[name] || Number(name in LABEL_LANES || name === "tensorcore" || name === "wait");
    if (!rows) continue;
    const rowHeight = name === "tensorcore" ? 56 : Math.min(24, 120 / rows);
    lanes.set(name, { title, top, rowHeight, height: rows * rowHeight });
    top += rows * rowHeight + LANE_GAP;
  }
  return lanes;
}

/** The stretches for which the TensorCore's ops and waits have one label. */
function labelledSpans(sheet, labelOf) {
  const spans = [];
  for (const { lane, node, start, seconds } of sheet.bars) {
    const label = labelOf(node);
    if (!label || (lane !== "tensorcore" && lane !== "wait")) continue;
    const last = spans.at(-1);
    if (last?.label === label && start - last.start < 1.1 * last.seconds) last.seconds = start + seconds - last.start;
    else spans.push({ label, start, seconds });
  }
  return spans;
}

/** What is in view: boxes for the wide, and for the thin, how much of each pixel column each colour covers. */
class TimelinePicture {
  constructor(lanes, x) {
    Object.assign(this, { lanes, x, boxes: [], coverage: new Map() });
    [this.left, this.right] = x.range();
    walkSheets(x, {
      sheet: (sheet, start, rows) => {
        for (const bar of sheet.bars) this.addBar(bar, start + bar.start, rows[bar.lane] + bar.row);
        this.addLabels(sheet, start);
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

  addLabels(sheet, start) {
    sheet.labels ??= Object.entries(LABEL_LANES).flatMap(([lane, [, labelOf]]) => labelledSpans(sheet, labelOf).map((span) => ({ lane, ...span })));
    const shortest = this.x.invert(this.left + THINNEST_BOX) - this.x.invert(this.left);
    for (const { lane, label, seconds, start: offset } of sheet.labels) {
      if (seconds >= shortest) this.addBox(lane, 0, start + offset, seconds, { label, brief: label.split("/").at(-1), colour: "control" });
    }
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

  draw(context) {
    const paints = Object.fromEntries([...Object.keys(RESOURCE_NAMES), "control", "band", "text"].map((name) => [name, paint(name)]));
    for (const { title, top, height } of this.lanes.values()) {
      context.fillStyle = paints.band;
      context.fillRect(this.left, top, this.right - this.left, height);
      context.fillStyle = paints.text;
      context.fillText(title, 0, top + height / 2);
    }
    for (const strip of this.coverage.values()) this.drawCoverage(context, strip, paints);
    for (const box of this.boxes) this.drawBox(context, box, paints);
  }

  /** A frame down all the lanes, which shows however thin the run is. */
  mark(context, run, height) {
    const from = Math.max(this.x(run.start), this.left - 2);
    const to = Math.min(this.x(run.start + run.seconds), this.right + 2);
    if (to < this.left || from > this.right) return;
    context.strokeStyle = context.fillStyle = paint("text");
    context.lineWidth = 1.5;
    context.strokeRect(from, 1, to - from, height - 2);
    context.globalAlpha = 0.08;
    context.fillRect(from, 1, to - from, height - 2);
    context.globalAlpha = 1;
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

  drawBox(context, box, paints) {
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
    const room = Math.floor((width - 5) / 6.6);
    const label = [box.label, box.brief].find((text) => text && text.length <= room) ?? (room > 7 && clipped(box.label, room));
    if (label && height >= 12) {
      context.fillStyle = "#fff";
      context.fillText(label, from + 3, top + height / 2 + 0.5, width - 5);
    }
  }
}
