// What the scatter charts share: a grid whose axes are both logarithmic, and picking a point.

/** Powers of ten while several are in view, and then finer. */
function logTicks(scale) {
  const [low, high] = scale.domain();
  if (high / low < 8) return d3.ticks(low, high, 5);
  const powers = d3.range(Math.floor(Math.log10(low)), Math.log10(high));
  return d3.cross(powers, high / low > 300 ? [1] : [1, 2, 5], (power, digit) => Number(`${digit}e${power}`)).filter((tick) => tick >= low && tick <= high);
}

/** Clears the chart. Each axis is [scale, format, optional title]. */
function drawAxes(svg, [x, xFormat, xTitle], [y, yFormat, yTitle]) {
  const [[left, right], [bottom, top]] = [x.range(), y.range()];
  svg.selectChildren().remove();
  svg.append("g").attr("transform", `translate(0,${bottom})`)
    .call(d3.axisBottom(x).tickValues(logTicks(x)).tickFormat((tick) => xFormat(tick)).tickSize(top - bottom).tickPadding(8));
  svg.append("g").attr("transform", `translate(${left},0)`)
    .call(d3.axisLeft(y).tickValues(logTicks(y)).tickFormat((tick) => yFormat(tick)).tickSize(left - right).tickPadding(8));
  svg.append("text").attr("x", (left + right) / 2).attr("y", bottom + 38).attr("text-anchor", "middle").text(xTitle);
  svg.append("text").attr("transform", `translate(12,${(top + bottom) / 2}) rotate(-90)`).attr("text-anchor", "middle").text(yTitle);
}

/** The one of `points` whose centre is nearest to the pointer, so that no circle hides another. */
function nearestPoint(svg, event, points, place, reach) {
  const pointer = d3.pointer(event, svg.node());
  const away = (point) => Math.hypot(...place(point).map((at, axis) => at - pointer[axis]));
  const nearest = d3.least(points, away);
  return away(nearest) <= reach ? nearest : null;
}
