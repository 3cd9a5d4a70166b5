// The roofline: each op's FLOPs a second against its FLOPs a byte.

const ROOFLINE = { height: 380, left: GUTTER, right: 16, top: 20, bottom: 44, largestRadius: 20 };

function showRoofline() {
  const { points } = data.roofline;
  if (!points.length) {
    section("roofline").append(el("div", "No op both computes and touches HBM."));
    return;
  }
  const svg = d3.create("svg").attr("height", ROOFLINE.height).attr("role", "img").attr("aria-label", "Roofline");
  section("roofline").append(legend(["mxu", "vpu", "hbm"].map((name) => [name, RESOURCE_NAMES[name]])), svg.node());
  const draw = () => drawRoofline(svg, svg.node().clientWidth);
  draw();
  events.on("redraw.roofline", draw);
}

function drawRoofline(svg, width) {
  const { bandwidth, ceilings, points } = data.roofline;
  const { height, left, right, top, bottom, largestRadius } = ROOFLINE;
  const highest = ceilings.at(-1)[1];
  // Scalar ops would stretch the axes over many empty decades, so they sit on the edge.
  const weighty = points.filter((point, rank) => !rank || point.seconds >= summary.seconds / 2000);
  const [least, most] = d3.extent([...weighty.map((point) => point.intensity), 10, (4 * highest) / bandwidth]);
  const x = d3.scaleLog([least / 2, most * 2], [left, width - right]).clamp(true);
  const slowest = Math.min(d3.min(weighty, (point) => point.rate), (bandwidth * least) / 2);
  const y = d3.scaleLog([slowest / 2, highest * 2.5], [height - bottom, top]).clamp(true);
  const decades = (scale) => scale.ticks().filter((tick) => Number.isInteger(+Math.log10(tick).toFixed(6)));

  svg.selectChildren().remove();
  svg.append("g").attr("transform", `translate(0,${height - bottom})`)
    .call(d3.axisBottom(x).tickValues(decades(x)).tickFormat(d3.format(",")).tickSize(top + bottom - height).tickPadding(8));
  svg.append("g").attr("transform", `translate(${left},0)`)
    .call(d3.axisLeft(y).tickValues(decades(y)).tickFormat((rate) => `${flopsText(rate).replace(/\.0+/, "")}/s`).tickSize(left + right - width).tickPadding(8));
  svg.append("text").attr("x", (left + width) / 2).attr("y", height - 4).attr("text-anchor", "middle").text("FLOPs for each byte of HBM traffic");

  const [first, last] = x.domain();
  ceilings.forEach(([name, rate], index) => {
    const start = index ? ceilings[0][1] / bandwidth : first;
    const corners = [[start, start * bandwidth], [rate / bandwidth, rate], [last, rate]];
    svg.append("path").attr("class", index ? "roof higher" : "roof").attr("d", d3.line(([a]) => x(a), ([, b]) => y(b))(corners));
    svg.append("text").attr("x", x(rate / bandwidth) - 14).attr("y", y(rate) - 2).attr("text-anchor", "end").text(`${name}, ${flopsText(rate)}/s`);
  });
  const along = Math.sqrt((first * ceilings[0][1]) / bandwidth);
  svg.append("text").attr("x", x(along) - 8).attr("y", y(along * bandwidth) - 8).attr("text-anchor", "end").text(`HBM, ${threeFigures(bandwidth / 1e12)} TB/s`);

  const radius = d3.scaleSqrt([0, Math.max(points[0].seconds, summary.seconds / 10)], [0, largestRadius]);
  svg.append("g").selectAll("circle").data(points).join("circle")
    .attr("cx", (point) => x(point.intensity))
    .attr("cy", (point) => y(point.rate))
    .attr("r", (point) => Math.max(radius(point.seconds), 2))
    .style("fill", (point) => colour(nodes[point.nodes[0]].op.resource))
    .on("pointermove", (event, point) => tooltip(event, describePoint(point)))
    .on("pointerleave", (event) => tooltip(event, null))
    .on("click", (event, point) => events.call("choose", null, nodes[point.nodes[0]]));
}

function describePoint(point) {
  const node = nodes[point.nodes[0]];
  return [
    node.name + (point.nodes.length > 1 ? ` and ${countText(point.nodes.length - 1)} like it` : ""),
    `${secondsText(point.seconds)}, ${shareText(point.seconds)} of the step`,
    `${flopsText(point.rate)}/s at ${threeFigures(point.intensity)} FLOPs a byte`,
    fileAndLine(node.op.source),
  ];
}
