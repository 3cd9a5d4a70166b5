// Latency against cost: each candidate that fits, and the line through those that none beats on both.

const FRONTIER = { height: 340, left: 84, right: 24, top: 16, bottom: 44, reach: 20 };

function frontierChart({ entries, isPriced, maxLatency }) {
  const costText = isPriced ? dollarsText : threeFigures;
  const costTitle = isPriced ? "dollars for a million tokens" : "chip-seconds for a million tokens";
  const svg = d3.create("svg").attr("class", "chart").attr("height", FRONTIER.height).attr("role", "img").attr("aria-label", "Latency against cost");
  let place = null;
  const draw = () => {
    const { height, left, right, top, bottom } = FRONTIER;
    if (!svg.node().clientWidth) return;
    const scale = (values, range) => d3.scaleLog([d3.min(values) / 1.15, d3.max(values) * 1.15], range);
    const x = scale([...entries.map(({ point }) => point[0]), maxLatency], [left, svg.node().clientWidth - right]);
    const y = scale(entries.map(({ point }) => point[1]), [height - bottom, top]);
    place = ({ point }) => [x(point[0]), y(point[1])];
    drawAxes(svg, [x, secondsText, "a step's time"], [y, costText, costTitle]);
    if (maxLatency) {
      svg.append("path").attr("class", "roof higher").attr("d", `M${x(maxLatency)},${top}V${height - bottom}`);
      svg.append("text").attr("x", x(maxLatency)).attr("y", top - 4).attr("text-anchor", "middle").text(`limit, ${secondsText(maxLatency)}`);
    }
    const frontier = d3.sort(entries.filter((entry) => entry.on_frontier), ({ point }) => point[0]);
    svg.append("path").attr("class", "roof").attr("d", d3.line().curve(d3.curveStepAfter)(frontier.map(place)));
    const at = (entry) => `translate(${place(entry)})`;
    svg.append("g").selectAll("circle").data(entries.toReversed()).join("circle").attr("transform", at)
      .attr("r", (entry) => (entry.on_frontier ? 7 : 5)).classed("chosen", (entry) => entry === chosenCandidate())
      .style("fill", (entry) => colour(entry.rank === 1 ? "good" : entry.rank ? "mxu" : "other"));
    svg.append("g").selectAll("text").data(frontier.filter((entry) => entry.rank)).join("text").attr("transform", at)
      .attr("x", -8).attr("y", 16).attr("text-anchor", "end").text((entry) => `#${entry.rank}`);
  };
  const under = (event) => nearestPoint(svg, event, entries, place, FRONTIER.reach);
  const describe = (entry) => entry && [entry.label, `${secondsText(entry.point[0])} a step`, `${threeFigures(entry.point[1])} ${costTitle}`, entry.reason];
  svg.on("pointermove", (event) => tooltip(event, describe(under(event))))
    .on("pointerleave", (event) => tooltip(event, null))
    .on("click", (event) => store.go({ candidate: under(event)?.label }));
  keepDrawn(svg.node(), draw);
  store.watch(["candidate"], draw);
  const key = [["good", "the best"], ["mxu", "ranked"], entries.some((entry) => !entry.rank) && ["other", "over the limit on latency"]];
  return [legend(key.filter(Boolean)), svg.node()];
}
