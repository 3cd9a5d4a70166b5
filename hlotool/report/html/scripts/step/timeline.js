// The timeline: a lane for each resource, with the TensorCore's waits marked, and HBM in use below.

const REACH_PIXELS = 2;

addView("timeline", "Timeline", (view) => {
  const lanes = layOutLanes();
  const height = d3.max(lanes.values(), (lane) => lane.top + lane.height);
  let picture = null;
  const timeline = new TimeView(height, "The step's timeline", (context, x) => {
    picture = new TimelinePicture(lanes, x);
    picture.draw(context);
    const run = chosenRun();
    if (run) picture.mark(context, run, height);
  });
  const used = new Set(step.busy.map(([lane, , resource]) => barColour(lane, resource)));
  const hint = [
    keyHint(["W", "S"], "or Ctrl + scroll: zoom"), keyHint(["A", "D"], "or drag: pan"), keyHint(["\u2190", "\u2192"], "previous, next op"),
    keyHint(["F"], "fit the op"), keyHint(["0"], "whole step"), "Click an op for details, or a trip or a scope to zoom to it.",
  ];
  view.element.append(card("Timeline", hint,
    el("div.toolbar", legend(Object.entries(RESOURCE_NAMES).filter(([name]) => used.has(name))), TimeView.buttons()),
    timeline.element));
  addHbmCurve(view.element.lastChild, 120);

  const under = ({ offsetX, offsetY }) => {
    const box = picture.boxAt(offsetX, offsetY);
    return box && !box.bar ? box : offsetX >= GUTTER && runAt(lanes, timeline.x, offsetX, offsetY);
  };
  timeline.start((event) => {
    const found = under(event);
    timeline.canvas.style.cursor = found ? "pointer" : "";
    return found && (found.bar ? describeRun(found) : describeStretch(found));
  });
  timeline.canvas.onclick = (event) => {
    const found = under(event);
    if (found?.bar) store.go({ op: found.bar.node.name, at: middle(found) });
    else if (found) store.go({ t: stretchAround(found.nest ? tripNear(found.nest, found.start, timeline.x.invert(event.offsetX)) : found, 0.03) });
  };
  view.keys = { ...timeline.keys(), f: showInTimeline, arrowleft: () => chooseNext(-1), arrowright: () => chooseNext(1) };
});

function showInTimeline() {
  const run = chosenRun();
  if (run) store.go({ view: "timeline", t: stretchAround(run, 2) });
}

/** The run under the pointer or, where they are thin, the longest that is within reach. */
function runAt(lanes, x, left, top) {
  const [name, lane] = [...lanes].find(([, each]) => top >= each.top && top < each.top + each.height) ?? [];
  const time = x.invert(left);
  const reach = x.invert(left + REACH_PIXELS) - time;
  const near = [...runsAround(time, reach)].filter((run) => run.bar.lane === name);
  const inRow = near.filter((run) => run.row === Math.floor((top - lane.top) / lane.rowHeight));
  return inRow.find((run) => distance(run, time) <= 0 && run.seconds > reach / REACH_PIXELS) ?? d3.greatest(inRow, (run) => run.seconds);
}

/** Moves to the TensorCore's next op or wait, or its previous one, and keeps that in view. */
function chooseNext(direction) {
  const [start, end] = stretchInView();
  const now = chosenRun() ?? { start, seconds: 0 };
  const edge = (direction > 0 ? now.start + now.seconds : now.start) + direction * WHOLE_STEP * 1e-13;
  const beyond = [...runsAround(edge, Infinity)].filter((run) => (
    ["tensorcore", "wait"].includes(run.bar.lane) && direction * (middle(run) - edge) > 0
  ));
  const next = d3.least(beyond, (run) => distance(run, edge));
  if (!next) return;
  const at = middle(next);
  store.amend({ op: next.bar.node.name, at, t: at > start && at < end ? store.state.t : stretch(at - (end - start) / 2, at + (end - start) / 2) });
}

function describeStretch({ nest, label, start, seconds }) {
  return [label, `${secondsText(seconds)}, from ${secondsText(start)}`, nest?.trips > 1 && `${secondsText(nest.seconds / nest.trips)} a trip`];
}

function describeRun(run) {
  const { node, lane, resource } = run.bar;
  return [
    lane === "wait" ? `Waiting for ${node.name}` : node.name,
    `${secondsText(run.seconds)} this run, from ${secondsText(run.start)}`,
    tripsText(run),
    [node.op?.kind, RESOURCE_NAMES[resource], node.op?.phase].filter(Boolean).join(", "),
    `${lineText(node.stack[0])} ${node.op?.scope ?? ""}`.trim(),
  ];
}
