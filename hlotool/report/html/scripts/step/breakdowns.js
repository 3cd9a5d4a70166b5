// Time by layer, as a tree, and by kind of op.

const OPEN_SHARE = 0.2;
const OPEN_ROWS = 20;

addView("breakdowns", "Layers", (view) => {
  const repeats = {
    title: "Repeats", number: true,
    hint: "How often nearly all of it runs in a step, and the time of one run: for repeated layers, of one layer",
    cell: (total) => total.runs > 1 && `${countText(total.runs)} \u00d7 ${secondsText(total.each)}`,
  };
  view.element.append(
    card("By layer", "An op's time on the TensorCore, and any wait for it. Scanned layers are under \u201cloop\u201d; * stands for a layer's number.",
      phaseLegend(), totalsTable("Scope", openedLayers(), [repeats])),
    card("By kind of op", "A transfer counts for as long as the TensorCore waits for it.", totalsTable("Kind", data.kinds, phaseColumns())),
  );
});

/** Beyond the weighty children of a scope, the small ones share a row that opens. */
function withSmallOnesGathered(totals) {
  for (const total of totals) total.children = withSmallOnesGathered(total.children);
  const kept = totals.filter((total, rank) => !rank || total.seconds >= summary.seconds / 40 || total.seconds >= totals[0].seconds / 4);
  const children = totals.slice(kept.length);
  if (children.length < 2) return totals;
  const phases = data.phases.map(({ label }) => [label, d3.sum(children, (total) => total.phases[label])]);
  const seconds = d3.sum(children, (total) => total.seconds);
  return [...kept, { label: `${countText(children.length)} smaller`, seconds, phases: Object.fromEntries(phases), nodes: [], children }];
}

/** With the weighty scopes open, level by level, while there is room. */
function openedLayers() {
  const roots = withSmallOnesGathered(data.layers);
  const queue = [...roots];
  for (const total of queue) {
    total.isOpen = total.seconds >= OPEN_SHARE * summary.seconds && queue.length < roots.length + OPEN_ROWS;
    if (total.isOpen) queue.push(...total.children);
  }
  return roots;
}
