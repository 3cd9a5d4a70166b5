// Single runs of ops. A loop is stored once, so its trips are worked out as they are needed.

const NO_ROWS = Object.fromEntries(Object.keys(data.laneTitles).map((lane) => [lane, 0]));
const rowsWithin = (nest, rows) => Object.fromEntries(Object.entries(rows).map(([lane, row]) => [lane, row + nest.firstRows[lane]]));
const distance = (run, time) => Math.max(run.start - time, time - run.start - run.seconds);
const middle = (run) => run.start + run.seconds / 2;

/** The trip that is nearest to `time`, of a loop that begins at `begin`. */
function tripNear(nest, begin, time) {
  const seconds = nest.seconds / nest.trips;
  const number = Math.max(0, Math.min(Math.floor((time - begin) / seconds), nest.trips - 1));
  return { nest, number, seconds, start: begin + number * seconds };
}

/** Every run of a bar around `time`, looking into the nearest trip of each loop within `reach`. */
function* runsAround(time, reach, sheet = step, start = 0, rows = NO_ROWS, trips = []) {
  for (const bar of sheet.bars) {
    const run = { bar, trips, start: start + bar.start, seconds: bar.seconds, row: rows[bar.lane] + bar.row };
    if (distance(run, time) <= reach) yield run;
  }
  const near = sheet.nests.map((nest) => tripNear(nest, start + nest.start, time)).filter((trip) => distance(trip, time) <= reach);
  for (const trip of d3.sort(near, (each) => distance(each, time)).slice(0, 3)) {
    yield* runsAround(time, reach, trip.nest.body, trip.start, rowsWithin(trip.nest, rows), [...trips, trip]);
  }
}

/** The instructions that take time in a sheet, or in anything under it. */
function nodesWithin(sheet) {
  sheet.nodes ??= new Set([...sheet.bars.map((bar) => bar.node), ...sheet.nests.flatMap((nest) => [nest.node, ...nodesWithin(nest.body)])]);
  return sheet.nodes;
}

/** The run of an instruction that is nearest to `time`, if it takes any. */
function runNear(node, time, sheet = step, start = 0, trips = []) {
  const own = [...sheet.bars, ...sheet.nests].filter((each) => each.node === node);
  const runs = own.map((each) => ({ trips, start: start + each.start, seconds: each.seconds }));
  const inner = sheet.nests.filter((nest) => nodesWithin(nest.body).has(node)).map((nest) => tripNear(nest, start + nest.start, time));
  const trip = d3.least(inner, (each) => distance(each, time));
  if (trip) runs.push(runNear(node, time, trip.nest.body, trip.start, [...trips, trip]));
  return d3.least(runs, (run) => distance(run, time));
}

const chosenRun = () => chosenNode() && runNear(chosenNode(), Number(store.state.at) || 0);

function tripsText({ trips }) {
  const repeated = trips.filter(({ nest }) => nest.trips > 1);
  return repeated.map(({ nest, number }) => `trip ${countText(number + 1)} of ${countText(nest.trips)} of ${nest.label}`).join(", ");
}

/**
 * Visits what is in view. A loop's trips are visited one by one only if each is wide enough to be worth it,
 * so the work is bounded by the pixels and not by the trip counts.
 *
 * visitor.sheet(sheet, start, rows)                 one run of a computation
 * visitor.trips(nest, first, count, start, rows)    one trip, or all of them if they are folded
 * visitor.folded(nest, start, rows)                 in place of the runs of a folded loop's body
 */
function walkSheets(x, visitor, sheet = step, start = 0, rows = NO_ROWS) {
  const [from, to] = x.domain();
  const pixelsASecond = (x.range()[1] - x.range()[0]) / (to - from);
  visitor.sheet(sheet, start, rows);
  for (const nest of sheet.nests) {
    const begin = start + nest.start;
    if (begin > to || begin + nest.seconds < from) continue;
    const period = nest.seconds / nest.trips;
    const inner = rowsWithin(nest, rows);
    if (period * pixelsASecond < (nest.trips > 1 ? Math.min(Math.max(4, nest.body.bars.length / 60), 300) : 1)) {
      visitor.trips?.(nest, 0, nest.trips, begin, rows);
      visitor.folded(nest, begin, inner);
      continue;
    }
    const first = Math.max(0, Math.floor((from - begin) / period));
    const count = Math.min(nest.trips, Math.ceil((to - begin) / period)) - first;
    for (let offset = 0; offset < count; offset++) {
      const tripStart = begin + (first + offset) * period;
      visitor.trips?.(nest, first + offset, 1, tripStart, rows);
      walkSheets(x, visitor, nest.body, tripStart, inner);
    }
  }
}
