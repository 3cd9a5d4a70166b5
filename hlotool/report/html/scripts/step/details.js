// The chosen instruction's details: its cost, source, neighbours and tiles.

keepPanel(["op", "at"], () => {
  const node = chosenNode();
  if (!node) return null;
  const run = chosenRun();
  const side = (direction) => {
    const found = neighbours(node, direction);
    return found.length > 0 && el("div.links", firstFew(found, GRAPH.fanOut, (other) => opLink(other, true)));
  };
  const parts = [
    factList(opFacts(node, run)),
    [el("h3", "Neighbours"), graphPicture(node), factList([["Reads", side("operands")], ["Read by", side("users")]])],
    node.op?.tiles && tileDetails(node.op.tiles),
    node.kernel && blockDetails(node.kernel),
    [el("h3", "In the dump"), factList([
      ["Opcode", node.opcode],
      ["Holds", node.op?.contents],
      ["Shape", el("span.code", node.shape)],
      ["Name in JAX", node.op?.opName && el("span.code", node.op.opName)],
    ])],
  ];
  return { title: node.name, action: run && button("Show in timeline", showInTimeline), parts };
});

function sourceFacts({ stack: [line, ...callers], op }) {
  const text = line && files.get(line.file)?.[line.number - 1];
  const added = op?.isAdded && el("div.muted", "The dump gives this op no line: this is its nearest neighbour's.");
  return [
    ["Source", line && [lineLink(line), " ", el("span.muted", line.within), text && el("div.code.quote", text.trim()), added]],
    ["Called from", callers.length > 0 && el("div.links", firstFew(callers, 3, (caller) => lineLink(caller)))],
    ["Part, scope", [op?.part, op?.scope].filter(Boolean).join(", ")],
  ];
}

function opFacts(node, run) {
  const { op } = node;
  if (!op) return [["Kind", node.opcode], ...sourceFacts(node)];
  const amounts = (parts, format) => parts.filter(([, amount]) => amount).map(([name, amount]) => `${format(amount)} ${name}`).join(", ");
  const [kind, driver, devices, bytes] = op.transfer || [];
  const allSeconds = d3.sum(op.repeats, (each) => each.stepSeconds);
  return [
    ["Kind", [swatch(op.resource), `${op.kind}, ${RESOURCE_NAMES[op.resource] ?? op.resource}, ${op.phase}`]],
    ...sourceFacts(node),
    ["Per step", `${secondsText(op.stepSeconds)}, ${shareText(op.stepSeconds)}, in ${plural(op.runs, "run")}`],
    ["Waits per step", op.exposedSeconds && secondsText(op.exposedSeconds)],
    ["With repeats", op.repeats.length > 1 && `${secondsText(allSeconds)}, ${shareText(allSeconds)}, in ${plural(op.repeats.length, "op")}`],
    ["Per run", secondsText(op.seconds)],
    ["Busy per run", amounts([["MXU", op.mxuSeconds], ["VPU", op.vpuSeconds], ["HBM", op.hbmSeconds]], secondsText)],
    ["Work per run", amounts([["matmul", op.matmulFlops], ["vector", op.vectorFlops]], flopsText)],
    ["HBM per run", op.hbmBytes && bytesText(op.hbmBytes)],
    ["Transfer", kind && `${kind} of ${bytesText(bytes)}${devices > 1 ? ` among ${devices} devices` : ""}, driver: ${driver}`],
    ["This run", store.state.at && run && [`from ${secondsText(run.start)}`, tripsText(run)].filter(Boolean).join(", ")],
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
