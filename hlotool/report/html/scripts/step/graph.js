// The graph around one instruction, laid out by dagre. It looks through what only passes values along.

const GRAPH = { fanOut: 3, nodeWidth: 138, nodeHeight: 50 };

/** The elements of its largest array. */
function elementCount({ shape }) {
  return d3.max(shape.matchAll(/\[([\d,]+)\]/g), ([, dims]) => dims.split(",").reduce((count, size) => count * size, 1)) ?? 1;
}

/** Its operands, the largest first, or its users, the costliest first. */
function neighbours(node, direction) {
  // An element of a loop's state says more than the whole state does.
  const passesAlong = (other) => other.opcode === "bitcast" || (other.opcode === "get-tuple-element" && (direction === "users" || other.operands[0].op));
  const beyond = (other) => (passesAlong(other) ? other[direction].flatMap(beyond) : [other]);
  return d3.sort(new Set(node[direction].flatMap(beyond)), (other) => (
    direction === "operands" ? -elementCount(other) : -(other.op?.stepSeconds ?? 0)
  ));
}

/** The first few on each side, and one step further from each of those. */
function layOutGraph(centre) {
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 8, ranksep: 22, marginx: 6, marginy: 8 });
  const add = (node) => graph.setNode(`n:${node.name}`, { node, width: GRAPH.nodeWidth, height: GRAPH.nodeHeight });
  add(centre);
  for (const direction of ["operands", "users"]) {
    const link = (near, far) => {
      add(far);
      graph.setEdge(...(direction === "users" ? [near, far] : [far, near]).map((node) => `n:${node.name}`), {});
    };
    for (const near of neighbours(centre, direction).slice(0, GRAPH.fanOut)) {
      link(centre, near);
      // Beyond a loop's tuple lies everything, and none of it is near.
      if (near.op || near.opcode.endsWith("-done")) for (const far of neighbours(near, direction).slice(0, 1)) link(near, far);
    }
  }
  dagre.layout(graph);
  return graph;
}

function graphPicture(centre) {
  const graph = layOutGraph(centre);
  const { width, height } = graph.graph();
  const svg = d3.create("svg").attr("class", "graph").attr("viewBox", [0, 0, width, height]).style("max-height", `${height}px`)
    .attr("role", "group").attr("aria-label", "The graph around the chosen op");
  svg.append("marker").attr("id", "arrow").attr("viewBox", "0 0 8 8").attr("refX", 8).attr("refY", 4)
    .attr("markerWidth", 7).attr("markerHeight", 7).attr("orient", "auto").append("path").attr("d", "M0,0L8,4L0,8z");
  const curve = d3.line((point) => point.x, (point) => point.y).curve(d3.curveBasis);
  svg.append("g").selectAll("path").data(graph.edges()).join("path")
    .attr("class", "edge").attr("marker-end", "url(#arrow)").attr("d", (edge) => curve(graph.edge(edge).points));
  svg.append("g").selectAll("g").data(graph.nodes().map((id) => graph.node(id))).join("g")
    .attr("transform", ({ x, y }) => `translate(${x},${y})`).attr("text-anchor", "middle")
    .each(function draw(box) { drawNode(d3.select(this), box, box.node === centre); });
  return svg.node();
}

function drawNode(group, { node, width, height }, isChosen) {
  group.classed("node", true).classed("chosen", isChosen).on("click", () => store.go({ op: node.name }));
  group.append("title").text(`${node.name}\n${node.shape}`);
  group.append("rect").attr("x", -width / 2).attr("y", -height / 2).attr("width", width).attr("height", height).attr("rx", 6)
    .style("stroke", colour(node.op?.resource ?? "line"));
  const words = [node.name, bareShape(node.shape), node.op ? `${clipped(node.op.kind, 14)}, ${secondsText(node.op.seconds)}` : node.opcode];
  group.selectAll("text").data(words).join("text")
    .attr("y", (word, index) => 14 * index - 10).classed("name", (word, index) => !index).text((word, index) => clipped(word, [19, 21, 24][index]));
}
