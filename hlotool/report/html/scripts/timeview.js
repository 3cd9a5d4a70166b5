// A canvas over the step's time that pans and zooms, and the walk through nested loops that feeds it.

const GUTTER = 112;
const NO_ROWS = Object.fromEntries(Object.keys(data.laneTitles).map((lane) => [lane, 0]));

class TimeView {
  /** `draw(context, x)` paints for the scale `x`, whose range begins at GUTTER. */
  constructor(height, label, draw) {
    Object.assign(this, { height, draw, view: [0, summary.seconds || 1e-9] });
    this.canvas = el("canvas", { role: "img", ariaLabel: label, style: { height: `${height}px` } });
    this.axis = d3.create("svg");
    this.element = el("div.timeview", this.canvas, this.axis.node());
    this.whole = d3.scaleLinear().domain(this.view);
    // Down to some nanoseconds across, as far as a double can tell them apart.
    const deepest = Math.min(Math.max(summary.seconds / 2e-8, 1), 1e11);
    this.zoom = zoomBehaviour().scaleExtent([1, deepest]).on("zoom", ({ transform }) => {
      this.x = transform.rescaleX(this.whole);
      this.view = this.x.domain();
      this.frame ??= requestAnimationFrame(() => this.render());
    });
    d3.select(this.canvas).call(this.zoom);
  }

  buttons() {
    const by = (factor) => () => d3.select(this.canvas).call(this.zoom.scaleBy, factor);
    return [button("Zoom in", by(3)), button("Zoom out", by(1 / 3)), button("Whole step", () => this.show(...this.whole.domain()))];
  }

  /** Call it once the element is in the page, and whenever its width or the theme changes. */
  fit() {
    this.width = Math.max(this.canvas.clientWidth, GUTTER + 50);
    this.canvas.width = this.width * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    const extent = [[GUTTER, 0], [this.width, this.height]];
    this.whole.range([GUTTER, this.width]);
    this.zoom.extent(extent).translateExtent(extent);
    this.show(...this.view);
    this.render();
  }

  show(start, end) {
    const [, deepest] = this.zoom.scaleExtent();
    const scale = Math.max(1, Math.min(this.whole.domain()[1] / (end - start), deepest));
    const wanted = d3.zoomIdentity.translate((GUTTER + this.width) / 2 - scale * this.whole((start + end) / 2), 0).scale(scale);
    const extent = this.zoom.translateExtent();
    d3.select(this.canvas).call(this.zoom.transform, this.zoom.constrain()(wanted, extent, extent));
  }

  render() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    const context = this.canvas.getContext("2d");
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.clearRect(0, 0, this.width, this.height);
    context.font = "11.5px system-ui, sans-serif";
    context.textBaseline = "middle";
    this.draw(context, this.x);
    const ticks = (this.width - GUTTER) / 130;
    const [size, unit] = unitFor(this.view[1], TIME_UNITS) ?? TIME_UNITS.at(-1);
    const digits = d3.precisionFixed(d3.tickStep(...this.view, ticks) / size);
    this.axis.call(d3.axisBottom(this.x).ticks(ticks).tickSizeOuter(0).tickFormat((time) => `${(time / size).toFixed(digits)} ${unit}`));
  }
}

/**
 * Visits what is in view. A loop's trips are visited one by one only if each is wide enough to be worth it,
 * so the work is bounded by the pixels and not by the trip counts.
 *
 * visitor.sheet(sheet, start, rows)                 one run of a computation
 * visitor.trips(nest, first, count, start, rows)    one trip, or all of them if they are folded
 * visitor.folded(nest, start, rows)                 in place of the runs of a folded loop's body
 */
function walkSheets(x, visitor, sheet = step, start = 0, rows = NO_ROWS) {
  const [from, to] = x.domain();
  const pixelsASecond = (x.range()[1] - x.range()[0]) / (to - from);
  visitor.sheet(sheet, start, rows);
  for (const nest of sheet.nests) {
    const begin = start + nest.start;
    if (begin > to || begin + nest.seconds < from) continue;
    const period = nest.seconds / nest.trips;
    const inner = Object.fromEntries(Object.entries(rows).map(([lane, row]) => [lane, row + nest.firstRows[lane]]));
    if (period * pixelsASecond < (nest.trips > 1 ? Math.min(Math.max(4, nest.body.bars.length / 60), 300) : 1)) {
      visitor.trips?.(nest, 0, nest.trips, begin, rows);
      visitor.folded(nest, begin, inner);
      continue;
    }
    const first = Math.max(0, Math.floor((from - begin) / period));
    const count = Math.min(nest.trips, Math.ceil((to - begin) / period)) - first;
    for (let offset = 0; offset < count; offset++) {
      const tripStart = begin + (first + offset) * period;
      visitor.trips?.(nest, first + offset, 1, tripStart, rows);
      walkSheets(x, visitor, nest.body, tripStart, inner);
    }
  }
}
