// The headline figures, where the time goes, and what the estimate rests on.

function showSummary() {
  const facts = [
    summary.machine + (summary.chipIsAssumed ? " (assumed: use --chip)" : ""),
    plural(summary.devices, "device"),
    `${summary.stage} dump`,
    `${bytesText(summary.vmemLimit)} scoped VMEM`,
    `collectives ${summary.collectives}`,
    "modelled, for one device and one step",
  ];
  const [low, high] = summary.range.map(secondsText);
  const incomplete = summary.unmodelled.length ? ", without what is not modelled" : "";
  section("summary").append(
    el("h1", summary.module),
    el("p.hint", facts.join(" \u00b7 ")),
    el("div.figures",
      figureCard("Step time", secondsText(summary.seconds), `likely ${low} to ${high}${incomplete}`),
      figureCard("Utilisation", percentText(summary.utilisation), `of bf16 peak, ${flopsText(summary.matmulFlops)}`),
      figureCard("Exposed collectives", secondsText(summary.exposedSeconds), `${shareText(summary.exposedSeconds)} of the step`),
      figureCard(
        summary.fits ? "Peak HBM" : "Peak HBM: does not fit",
        bytesText(summary.peakBytes),
        `of ${bytesText(summary.capacity)}, ${bytesText(summary.hbmBytes)} moved`,
        !summary.fits,
      )),
    el("div.card", whereTheTimeGoes(), unmodelledNotes(), noteList(plural(summary.assumptions.length, "assumption"), summary.assumptions)),
  );
}

function figureCard(title, figure, note, isBad = false) {
  return el("div.card", el(isBad ? "div.bad" : "div.muted", title), el(isBad ? "div.figure.bad" : "div.figure", figure), el("div.muted", note));
}

function whereTheTimeGoes() {
  const named = summary.breakdown.filter(([, seconds]) => seconds >= summary.seconds / 2000);
  return [
    stackedBar(summary.breakdown),
    legend(named.map(([name, seconds]) => [name, data.places[name] ?? name, `${secondsText(seconds)}, ${shareText(seconds)}`])),
  ];
}

function unmodelledNotes() {
  const notes = d3.groups(summary.unmodelled, ([, reason]) => reason).map(([reason, items]) => (
    `${items[0][0]}${items.length > 1 ? ` and ${items.length - 1} more` : ""}: ${reason}`
  ));
  return noteList(el("span.bad", `${plural(summary.unmodelled.length, "op")} not modelled`), notes, true);
}

function noteList(title, notes, open = false) {
  return notes.length > 0 && el("details", { open }, el("summary", title), el("ul", notes.map((note) => el("li", note))));
}
