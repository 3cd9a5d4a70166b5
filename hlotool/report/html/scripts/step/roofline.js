// The roofline: each op's FLOPs a second against its FLOPs a byte.

const ROOFLINE = { height: 480, left: 92, right: 16, top: 12, bottom: 44, largestRadius: 18 };

addView("roofline", "Roofline", (view) => {
  const { points } = data.roofline;
  if (!points.length) {
    view.element.append(card("Roofline", "No op both computes and touches HBM."));
    return;
  }
  const pointOf = new Map(points.flatMap((point) => nodesAt(point.nodes).map((node) => [node, point])));
  const chosenPoint = () => pointOf.get(chosenNode());
  const svg = d3.create("svg").attr("class", "chart").attr("height", ROOFLINE.height).attr("role", "img").attr("aria-label", "Roofline").attr("tabindex", 0);
  const here = el("div");
  let scales = null;
  const draw = () => {
    const width = svg.node().clientWidth;
    if (width) scales = drawRoofline(svg, width, d3.zoomTransform(svg.node()), chosenPoint());
  };
  const zoom = zoomBehaviour().scaleExtent([0.2, 5000]).on("zoom", draw);
  const place = (point) => [scales.x(point.intensity), scales.y(point.rate)];
  const zoomBy = (factor) => () => svg.call(zoom.scaleBy, factor, place(chosenPoint() ?? points[0]));
  const panBy = (pixels) => () => svg.call(zoom.translateBy, pixels / d3.zoomTransform(svg.node()).k, 0);
  const reset = () => svg.call(zoom.transform, d3.zoomIdentity);
  const choose = (point) => point && store.go({ op: nodes[point.nodes[0]].name, at: "" });
  const chooseNext = (by) => () => choose(points[points.indexOf(chosenPoint()) + by]);
  const under = (event) => nearestPoint(svg, event, points, place, ROOFLINE.largestRadius + 4);

  const hint = [
    "TensorCore ops under one device's published limits. A circle's area is its time per step; prefetched operands can lift it above the slope.", el("br"),
    keyHint(["W", "S"], "or Ctrl + scroll: zoom"), keyHint(["A", "D"], "or drag: pan"), keyHint(["\u2190", "\u2192"], "points, by cost"),
  ];
  const key = legend(["mxu", "vpu", "hbm"].map((name) => [name, RESOURCE_NAMES[name]]));
  view.element.append(card("Roofline", hint,
    el("div.toolbar", key, el("div.toolbar", button("Zoom in", zoomBy(2)), button("Zoom out", zoomBy(1 / 2)), button("Reset", reset))), svg.node(), here));
  view.keys = { w: zoomBy(1.5), s: zoomBy(1 / 1.5), a: panBy(80), d: panBy(-80), 0: reset, arrowleft: chooseNext(-1), arrowright: chooseNext(1) };
  svg.call(zoom)
    .on("pointermove", (event) => tooltip(event, describePoint(under(event))))
    .on("pointerleave", (event) => tooltip(event, null))
    .on("click", (event) => choose(under(event)));
  keepDrawn(svg.node(), draw);
  store.watch(["op"], () => {
    const alike = nodesAt(chosenPoint()?.nodes ?? []);
    if (!here.contains(document.activeElement)) {
      here.replaceChildren(el("div.links", alike.length > 1 && [el("span.muted", "On this point:"), firstFew(alike, 4, (node) => opLink(node))]));
    }
    draw();
  });
});

function rooflineScales(width, transform) {
  const { bandwidth, ceilings, points } = data.roofline;
  const { height, left, right, top, bottom } = ROOFLINE;
  const highest = ceilings.at(-1)[1];
  // Scalar ops would stretch the axes over many empty decades, so they are left to zooming out.
  const weighty = points.filter((point, rank) => !rank || point.seconds >= summary.seconds / 2000);
  const [least, most] = d3.extent([...weighty.map((point) => point.intensity), 10, (4 * highest) / bandwidth]);
  const slowest = Math.min(d3.min(weighty, (point) => point.rate), (bandwidth * least) / 2);
  return {
    x: transform.rescaleX(d3.scaleLog([least / 2, most * 2], [left, width - right])),
    y: transform.rescaleY(d3.scaleLog([slowest / 2, highest * 2.5], [height - bottom, top])),
  };
}

function drawRoofline(svg, width, transform, chosen) {
  const { bandwidth, ceilings, points } = data.roofline;
  const { height, left, right, top, bottom, largestRadius } = ROOFLINE;
  const { x, y } = rooflineScales(width, transform);
  drawAxes(svg, [x, d3.format(","), "FLOPs for each byte of HBM traffic"], [y, (rate) => `${flopsText(rate).replace(/\.0+ /, " ")}/s`]);
  svg.append("clipPath").attr("id", "plot").append("rect").attr("x", left).attr("y", top).attr("width", width - left - right).attr("height", height - top - bottom);
  const plot = svg.append("g").attr("clip-path", "url(#plot)").attr("pointer-events", "none");

  const [first, last] = x.domain();
  ceilings.forEach(([name, rate], index) => {
    const start = Math.min(index ? ceilings[0][1] / bandwidth : first, rate / bandwidth);
    const corners = [[start, start * bandwidth], [rate / bandwidth, rate], [Math.max(last, rate / bandwidth), rate]];
    plot.append("path").attr("class", index ? "roof higher" : "roof").attr("d", d3.line(([a]) => x(a), ([, b]) => y(b))(corners));
    plot.append("text").attr("x", width - right - 6).attr("y", y(rate) - 4).attr("text-anchor", "end").text(`${name}, ${flopsText(rate)}/s`);
  });
  const along = Math.sqrt((first * ceilings[0][1]) / bandwidth);
  plot.append("text").attr("x", x(along) - 8).attr("y", y(along * bandwidth) - 8).attr("text-anchor", "end").text(`HBM, ${threeFigures(bandwidth / 1e12)} TB/s`);

  const radius = d3.scaleSqrt([0, Math.max(points[0].seconds, summary.seconds / 10)], [0, largestRadius]);
  plot.append("g").selectAll("circle").data(points).join("circle")
    .attr("cx", (point) => x(point.intensity))
    .attr("cy", (point) => y(point.rate))
    .attr("r", (point) => Math.max(radius(point.seconds), point === chosen ? 5 : 2.5))
    .style("fill", (point) => colour(nodes[point.nodes[0]].op.resource))
    .filter((point) => point === chosen).classed("chosen", true).raise();
  return { x, y };
}

function describePoint(point) {
  if (!point) return null;
  const node = nodes[point.nodes[0]];
  return [
    node.name + (point.nodes.length > 1 ? ` and ${countText(point.nodes.length - 1)} like it` : ""),
    `${secondsText(point.seconds)} per step, ${shareText(point.seconds)}`,
    `${flopsText(point.rate)}/s at ${threeFigures(point.intensity)} FLOPs a byte`,
    `${lineText(node.stack[0])} ${node.op.scope}`.trim(),
  ];
}
