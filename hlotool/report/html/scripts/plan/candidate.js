// One candidate: the link that chooses it, and its details.

const candidates = new Map([...data.dropped, ...data.rankings.flatMap((ranking) => ranking.entries)].map((entry) => [entry.label, entry]));
const chosenCandidate = () => candidates.get(store.state.candidate);
const dollarsText = (dollars) => `$${threeFigures(dollars)}`;
const byPlace = (entry) => d3.sort(Object.entries(entry.estimate.breakdown), ([place]) => Object.keys(data.places).indexOf(place));

function candidateLink(entry) {
  return button(entry.label, () => {
    store.go({ candidate: entry.label });
    focusPanel();
  }, ".link.candidate-link");
}

keepPanel(["candidate"], () => {
  const entry = chosenCandidate();
  if (!entry) return null;
  const { estimate } = entry;
  const outcome = factList([
    ["Place", entry.rank ? `${entry.rank}${entry.tied_with.length ? `, too close to tell from ${entry.tied_with.join(", ")}` : ""}` : data.droppedTitles[entry.status]],
    [entry.rank ? "Against the best" : "Why", entry.reason && prose(entry.reason)],
    ["Slice", `${entry.slices > 1 ? `${entry.slices} \u00d7 ` : ""}${entry.chip} ${entry.topology}, ${plural(entry.devices, "device")}`],
    ["Step", estimate && `${secondsText(estimate.step_seconds)}, ${likelyText(estimate.step_seconds_range, secondsText)}`],
    ["Peak HBM", estimate && `${bytesText(estimate.peak_hbm_bytes)} of ${bytesText(entry.capacity)}: ${entry.fit}`],
    ["Tokens a step", entry.tokens && countText(entry.tokens)],
    ["To launch", entry.launch && code(entry.launch, true)],
  ]);
  return { title: entry.label, parts: [outcome, ...(estimate ? estimateDetails(entry) : [])] };
});

function estimateDetails(entry) {
  const { waits, assumptions, unmodelled } = entry.estimate;
  const items = (texts) => el("ul", texts.map((text) => el("li", prose(text))));
  return [
    [el("h3", "Where the time goes"), stackedBar(byPlace(entry)), legend(byPlace(entry).map(([place, seconds]) => [place, data.places[place], secondsText(seconds)]))],
    Object.keys(waits).length > 0 && [el("h3", "Waits per step"), items(Object.entries(waits).map(([what, seconds]) => `${secondsText(seconds)} for ${what}`))],
    unmodelled.length > 0 && [el("h3.bad", "Not modelled"), items(unmodelled)],
    assumptions.length > 0 && [el("h3", "Assumed"), items(assumptions)],
  ];
}
