// The headline figures, where the time goes, what to change, and what the estimate rests on.

const FIT = { "fits": ["Peak HBM", ""], "close": ["Peak HBM: may not fit", ".warn"], "doesn't fit": ["Peak HBM: does not fit", ".bad"] };

addView("overview", "Overview", (view) => {
  const facts = [
    summary.machine + (summary.chipIsAssumed ? " (assumed: use --chip)" : ""),
    plural(summary.devices, "device"),
    `${summary.stage} dump`,
    `${bytesText(summary.vmemLimit)} scoped VMEM`,
    `collectives ${summary.collectives}`,
    ...(summary.tokens ? [`${countText(summary.tokens)} tokens a step, from ${summary.tokensFrom}`] : []),
    "modelled, for one device and one step",
  ];
  const incomplete = summary.unmodelled.length ? ", without what is not modelled" : "";
  const executed = percentText(summary.mfu) === percentText(summary.utilisation) ? "" : `; ${percentText(summary.utilisation)} with repeated and wasted work`;
  const cost = [summary.dollarsPerMillion && `$${threeFigures(summary.dollarsPerMillion)} a million`, summary.run];
  const [peakTitle, peakTone] = FIT[summary.fit];
  const named = summary.breakdown.filter(([, seconds]) => seconds >= summary.seconds / 2000);
  view.element.append(
    el("h1", summary.module),
    el("p.hint", facts.join(" \u00b7 ")),
    el("div.figures",
      figureCard("Step time", secondsText(summary.seconds), likelyText(summary.range, secondsText) + incomplete),
      figureCard("MFU", percentText(summary.mfu), `of bf16 peak, ${flopsText(summary.modelFlops)}${executed}`),
      summary.chipTokensPerSecond && figureCard("Tokens a second for a chip", threeFigures(summary.chipTokensPerSecond), cost.filter(Boolean).join("; ")),
      figureCard("Exposed collectives", secondsText(summary.exposedSeconds), `${shareText(summary.exposedSeconds)} of the step`),
      figureCard(peakTitle, bytesText(summary.peakBytes), `of ${bytesText(summary.capacity)}, ${likelyText(summary.peakRange, bytesText)}`, peakTone)),
    el("section",
      stackedBar(summary.breakdown),
      legend(named.map(([name, seconds]) => [name, data.places[name] ?? name, `${secondsText(seconds)}, ${shareText(seconds)}`])),
      unmodelledNotes(),
      noteList(plural(summary.assumptions.length, "assumption"), summary.assumptions.map(prose))),
    findingsCard(),
    card("By part of the model", "Told from the names of scopes, weights and functions: jax.named_scope places what is not named.",
      phaseLegend(), totalsTable("Part", data.parts, phaseColumns())),
  );
});

function unmodelledNotes() {
  const name = ([text]) => (nodesByName.has(text) ? opLink(nodesByName.get(text)) : el("span.code", text));
  const notes = d3.groups(summary.unmodelled, ([, reason]) => reason).map(([reason, items]) => [prose(reason), el("div.links", firstFew(items, 3, name))]);
  return noteList(el("span.bad", `${plural(summary.unmodelled.length, "op")} not modelled`), notes, true);
}
