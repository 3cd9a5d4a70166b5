// The graph around one instruction, laid out by dagre.

const GRAPH = { depth: 2, fanOut: [5, 2], nodeWidth: 156, nodeHeight: 52 };

/** Instructions within two edges, the costliest first; a stub counts any that are left out. */
function neighbourhood(centre) {
  const shown = new Set([centre]);
  const stubs = [];
  for (const direction of ["operands", "users"]) {
    let frontier = [centre];
    for (let depth = 0; depth < GRAPH.depth; depth++) {
      frontier = frontier.flatMap((node) => {
        // Beyond a loop's tuple lies everything, and none of it is near.
        if (depth && node[direction].length > 12) return [];
        const fresh = d3.sort(node[direction].filter((other) => !shown.has(other)), (other) => -(other.op?.stepSeconds ?? 0));
        const taken = fresh.slice(0, depth && frontier.length > 3 ? 1 : GRAPH.fanOut[depth]);
        for (const other of taken) shown.add(other);
        if (!depth && fresh.length > taken.length) stubs.push({ direction, name: `and ${countText(fresh.length - taken.length)} more`, isStub: true });
        return taken;
      });
    }
  }
  return { shown, stubs };
}

function layOutGraph(centre, rankdir) {
  const { shown, stubs } = neighbourhood(centre);
  const ids = new Map([...shown, ...stubs].map((node, index) => [node, `n${index}`]));
  const graph = new dagre.graphlib.Graph().setGraph({ rankdir, nodesep: 12, ranksep: 30, marginx: 14, marginy: 14 });
  for (const [node, id] of ids) graph.setNode(id, { node, width: node.isStub ? 84 : GRAPH.nodeWidth, height: node.isStub ? 24 : GRAPH.nodeHeight });
  const link = (from, to) => graph.setEdge(ids.get(from), ids.get(to), {});
  for (const node of shown) for (const operand of node.operands) if (shown.has(operand)) link(operand, node);
  for (const stub of stubs) link(...(stub.direction === "operands" ? [stub, centre] : [centre, stub]));
  dagre.layout(graph);
  return graph;
}

function drawGraph(svg, centre) {
  const frame = svg.node().getBoundingClientRect();
  const fittingScale = (layout) => Math.min(1, frame.width / layout.graph().width, frame.height / layout.graph().height);
  // Downwards or to the right, whichever leaves the text larger.
  const graph = d3.greatest(["TB", "LR"].map((rankdir) => layOutGraph(centre, rankdir)), fittingScale);
  svg.selectChildren().remove();
  svg.append("marker").attr("id", "arrow").attr("viewBox", "0 0 8 8").attr("refX", 8).attr("refY", 4)
    .attr("markerWidth", 7).attr("markerHeight", 7).attr("orient", "auto").append("path").attr("d", "M0,0L8,4L0,8z");
  const canvas = svg.append("g");
  const curve = d3.line((point) => point.x, (point) => point.y).curve(d3.curveBasis);
  canvas.selectAll("path").data(graph.edges()).join("path")
    .attr("class", "edge").attr("marker-end", "url(#arrow)").attr("d", (edge) => curve(graph.edge(edge).points));
  canvas.selectAll("g").data(graph.nodes().map((id) => graph.node(id))).join("g")
    .attr("transform", ({ x, y }) => `translate(${x},${y})`).attr("text-anchor", "middle")
    .each(function draw(box) { drawNode(d3.select(this), box, box.node === centre); });

  const { width, height } = graph.graph();
  const scale = fittingScale(graph);
  const zoom = zoomBehaviour().scaleExtent([Math.min(scale, 0.3), 3]).on("zoom", ({ transform }) => canvas.attr("transform", transform));
  svg.call(zoom).call(zoom.transform, d3.zoomIdentity.translate((frame.width - scale * width) / 2, (frame.height - scale * height) / 2).scale(scale));
}

function drawNode(group, { node, width, height }, isChosen) {
  if (node.isStub) {
    group.append("text").attr("y", 4).text(node.name);
    return;
  }
  group.classed("node", true).classed("chosen", isChosen).on("click", () => events.call("choose", null, node));
  group.append("title").text(`${node.name}\n${node.shape}`);
  group.append("rect").attr("x", -width / 2).attr("y", -height / 2).attr("width", width).attr("height", height).attr("rx", 6)
    .style("stroke", colour(node.op?.resource ?? "line"));
  const lines = [node.name, bareShape(node.shape), node.op ? `${node.opcode}, ${secondsText(node.op.seconds)}` : node.opcode];
  group.selectAll("text").data(lines).join("text")
    .attr("y", (line, index) => 15 * index - 11).classed("name", (line, index) => !index).text((line, index) => clipped(line, index ? 23 : 19));
}
