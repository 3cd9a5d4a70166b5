// A canvas over the step's time that pans and zooms. All of them show the stretch that is in the store.

const GUTTER = 112;
const WHOLE_STEP = summary.seconds || 1e-9;
// Down to some nanoseconds across, as far as a double can tell them apart.
const DEEPEST_ZOOM = Math.min(Math.max(WHOLE_STEP / 2e-8, 1), 1e11);

/** The store's form of a stretch, moved and resized to lie within the step. */
function stretch(start, end) {
  const length = Math.max(end - start, WHOLE_STEP / DEEPEST_ZOOM);
  if (!(length < WHOLE_STEP * 0.9999)) return "";
  const from = Math.max(0, Math.min(start, WHOLE_STEP - length));
  const digits = 5 + Math.ceil(Math.log10(WHOLE_STEP / length));
  return [from, from + length].map((time) => Number(time.toPrecision(digits))).join("_");
}

const stretchAround = ({ start, seconds }, margin) => stretch(start - margin * seconds, start + (1 + margin) * seconds);

function stretchInView() {
  const [start, end] = (store.state.t ?? "").split("_").map(Number);
  return start >= 0 && end > start && Number.isFinite(end) ? [start, end] : [0, WHOLE_STEP];
}

/** Shows `factor` times as much around the time `centre`, and moves on by a `shift` of what is in view. */
function moveInTime(factor, shift = 0, centre = d3.mean(stretchInView())) {
  const [start, end] = stretchInView();
  store.amend({ t: stretch(...[start, end].map((time) => centre + factor * (time - centre) + shift * (end - start))) });
}

class TimeView {
  /** `draw(context, x)` paints for the scale `x`, whose range begins at GUTTER. */
  constructor(height, label, draw) {
    Object.assign(this, { height, draw, pointer: null });
    this.canvas = el("canvas", { role: "img", ariaLabel: label, tabIndex: 0, style: { height: `${height}px` } });
    this.axis = d3.create("svg");
    this.element = el("div.timeview", this.canvas, this.axis.node());
    this.whole = d3.scaleLinear().domain([0, WHOLE_STEP]);
    this.zoom = zoomBehaviour().scaleExtent([1, DEEPEST_ZOOM]).on("zoom", ({ transform }) => {
      if (!this.isFollowing) store.amend({ t: stretch(...transform.rescaleX(this.whole).domain()) });
    });
    d3.select(this.canvas).call(this.zoom).on("dblclick.zoom", null);
  }

  static buttons() {
    return el("div.toolbar", button("Zoom in", () => moveInTime(1 / 3)), button("Zoom out", () => moveInTime(3)), button("Whole step", () => store.go({ t: "" })));
  }

  /** As in Perfetto, zooming is about the pointer. */
  keys() {
    const zoomBy = (factor) => () => moveInTime(factor, 0, this.pointer > GUTTER ? this.x.invert(this.pointer) : undefined);
    return { w: zoomBy(2 / 3), s: zoomBy(3 / 2), a: () => moveInTime(1, -0.15), d: () => moveInTime(1, 0.15), 0: () => store.go({ t: "" }) };
  }

  /** Call it once the element is in the page. `describe(event)` gives the lines of a tip. */
  start(describe) {
    this.canvas.onpointermove = (event) => {
      this.pointer = event.offsetX;
      tooltip(event, describe(event));
    };
    this.canvas.onpointerleave = (event) => tooltip(event, this.pointer = null);
    keepDrawn(this.canvas, (width) => {
      this.width = Math.max(width, GUTTER + 50);
      this.canvas.width = this.width * devicePixelRatio;
      this.canvas.height = this.height * devicePixelRatio;
      const extent = [[GUTTER, 0], [this.width, this.height]];
      this.whole.range([GUTTER, this.width]);
      this.zoom.extent(extent).translateExtent(extent);
      this.follow();
      this.render();
    });
    store.watch(["t", "op", "at"], () => {
      this.follow();
      this.frame ??= requestAnimationFrame(() => this.render());
    });
  }

  follow() {
    this.view = stretchInView();
    this.x = this.whole.copy().domain(this.view);
    const scale = WHOLE_STEP / (this.view[1] - this.view[0]);
    this.isFollowing = true;
    d3.select(this.canvas).call(this.zoom.transform, d3.zoomIdentity.translate(GUTTER - scale * this.whole(this.view[0]), 0).scale(scale));
    this.isFollowing = false;
  }

  render() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    if (!this.canvas.clientWidth) return;
    const context = this.canvas.getContext("2d");
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.clearRect(0, 0, this.width, this.height);
    context.font = "11.5px system-ui, sans-serif";
    context.textBaseline = "middle";
    this.draw(context, this.x);
    const ticks = (this.width - GUTTER) / 130;
    const [size, unit] = unitFor(this.view[1], TIME_UNITS) ?? TIME_UNITS.at(-1);
    const digits = Math.min(d3.precisionFixed(d3.tickStep(...this.view, ticks) / size), 15);
    this.axis.call(d3.axisBottom(this.x).tickValues(this.x.ticks(ticks).filter((time) => this.x(time) < this.width - 16)).tickSizeOuter(0).tickFormat((time) => `${(time / size).toFixed(digits)} ${unit}`));
  }
}
