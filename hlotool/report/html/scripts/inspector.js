// Everything about the chosen instruction: its cost, its tiles and its neighbours.

function showInspector() {
  const details = el("div");
  const svg = d3.create("svg").attr("class", "graph").attr("role", "img").attr("aria-label", "The graph around the chosen op");
  section("inspector").append(el("div.inspector", details, svg.node()));
  let chosen = d3.greatest(ops, (op) => op.stepSeconds)?.node ?? nodes.at(-1);
  const draw = () => {
    details.replaceChildren(el("div",
      el("h3", chosen.name),
      factList(opFacts(chosen)),
      chosen.op && el("div.toolbar", button("Show in the timeline", () => events.call("locate", null, chosen))),
      chosen.op?.tiles && tileDetails(chosen.op.tiles),
      chosen.kernel && blockDetails(chosen.kernel)));
    drawGraph(svg, chosen);
  };
  draw();
  events.on("redraw.inspector", draw);
  events.on("choose.inspector", (node) => {
    chosen = node;
    draw();
    tooltip(null, null);
    section("inspector").scrollIntoView({ block: "nearest" });
  });
}

function factList(facts) {
  return el("dl", facts.filter(([, value]) => value).map(([term, value]) => [el("dt", term), el("dd", value)]));
}

function opFacts(node) {
  const { op } = node;
  const what = [["Opcode", node.opcode], ["Shape", el("span.code", node.shape)]];
  if (!op) return what;
  const amounts = (parts, format) => parts.filter(([, amount]) => amount).map(([name, amount]) => `${format(amount)} ${name}`).join(", ");
  const [kind, driver, devices, bytes] = op.transfer ?? [];
  return [
    ...what,
    ["Holds", op.contents],
    ["Time", `${plural(op.runs, "run")} of ${secondsText(op.seconds)}, ${RESOURCE_NAMES[op.resource] ?? op.resource}`],
    ["In the step", `${secondsText(op.stepSeconds)}, ${shareText(op.stepSeconds)}`],
    ["Exposed", op.exposedSeconds && secondsText(op.exposedSeconds)],
    ["Transfer", kind && `${kind} of ${bytesText(bytes)}${devices > 1 ? ` among ${devices} devices` : ""}, driver: ${driver}`],
    ["Busy, a run", amounts([["MXU", op.mxuSeconds], ["VPU", op.vpuSeconds], ["HBM", op.hbmSeconds]], secondsText)],
    ["Work, a run", amounts([["matmul", op.matmulFlops], ["vector", op.vectorFlops]], flopsText)],
    ["HBM, a run", op.hbmBytes && bytesText(op.hbmBytes)],
    ["Phase", op.phase],
    ["Source", op.source],
    ["Name in JAX", op.opName && el("span.code", op.opName)],
  ];
}

function tileDetails(tiles) {
  const { m, n, k } = tiles;
  return [
    el("h3", "Tiles"),
    factList([
      ["m \u00d7 n \u00d7 k", `${[m, n, k].join(" \u00d7 ")}, chosen by ${tiles.from_compiler ? "the compiler" : "hlotool's model"}`],
      ["Steps", countText(tiles.steps)],
      ["VMEM", `${bytesText(tiles.vmem_bytes)} of ${bytesText(summary.vmemLimit)}`],
    ]),
    tilePicture(m, n, k),
  ];
}

function blockDetails({ grid, blocks }) {
  const rows = blocks.map((block) => [
    block.is_input ? "Reads" : "Writes",
    el("span.code", `${block.dtype}[${block.dims}] of [${block.array_dims}]`),
  ]);
  return [el("h3", "Tiles"), factList([["Grid", grid.map((size) => size ?? "data").join(" \u00d7 ") || "one step"], ...rows])];
}

/** The blocks of one step, to scale as far as they stay visible: left times right gives out. */
function tilePicture(m, n, k) {
  const side = (size) => Math.max((90 * size) / Math.max(m, n, k), 6);
  const height = Math.max(side(m), side(k));
  const svg = d3.create("svg").attr("class", "tiles").attr("width", 390).attr("height", height + 36).attr("text-anchor", "middle");
  [[m, k, "\u00d7"], [k, n, "\u2192"], [m, n, ""]].forEach(([rows, columns, sign], index) => {
    const block = svg.append("g").attr("transform", `translate(${55 + 130 * index},${12 + height / 2})`);
    block.append("rect").attr("x", -side(columns) / 2).attr("y", -side(rows) / 2).attr("width", side(columns)).attr("height", side(rows));
    block.append("text").attr("y", height / 2 + 17).text(`${rows} \u00d7 ${columns}`);
    block.append("text").attr("x", 65).attr("y", 4).text(sign);
  });
  return svg.node();
}
