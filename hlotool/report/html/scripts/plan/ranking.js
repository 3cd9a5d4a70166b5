// Each ranking: its verdict, what to launch, its frontier, and its candidates side by side.

addView("ranking", "Ranking", (view) => {
  const ranked = d3.sum(data.rankings, ({ entries }) => entries.filter((entry) => entry.rank).length);
  const facts = [...data.fixed, `${countText(ranked)} of ${plural(ranked + data.dropped.length, "candidate")} ranked by ${data.rankBy}`, "modelled"];
  view.element.append(el("div",
    el("h1", `A plan for ${data.machines.join(", ")}`),
    el("p.hint", facts.join(" \u00b7 ")),
    data.rankings.map(rankingCards),
    data.notes.length > 0 && card("Notes", "", el("ul", data.notes.map((note) => el("li", prose(note)))))));
});

function rankingCards(ranking) {
  const ranked = d3.sort(ranking.entries.filter((entry) => entry.rank), (entry) => entry.rank);
  const verdict = ranking.verdict.map(([label, text]) => [label, text && (label === "Its mesh" ? code(text, true) : text)]);
  const places = new Set(ranked.flatMap((entry) => byPlace(entry).filter(([, seconds]) => seconds).map(([place]) => place)));
  const canPlot = data.hasTokens && ranking.entries.length > 1 && ranking.entries.every(({ point }) => point[0] && point[1]);
  return [
    card(ranking.group || "The verdict", "", factList([...verdict, ["To launch", ranked[0]?.launch && code(ranked[0].launch, true)]])),
    ranked.length > 0 && card("Candidates", "Under each name is where it loses time to the best. \u2248 marks what is too close to the best to tell.",
      legend([...places].map((place) => [place, data.places[place]])), rankingTable(ranked).element),
    canPlot && card("Latency against cost", "Lower and further left is better. No candidate beats those on the line in both.", frontierChart(ranking)),
  ];
}

function rankingTable(ranked) {
  // Steps of different sizes compare by the time of a token.
  const isPerToken = data.hasTokens && data.rankBy !== "latency";
  const length = (entry) => entry.estimate.step_seconds / ((isPerToken && entry.tokens) || 1);
  const longest = d3.max(ranked, length) || 1;
  const figures = [
    numberColumn("Tokens/s", (entry) => entry.tokens_per_second, countText),
    numberColumn("$/Mtok", (entry) => entry.dollars_per_million_tokens, threeFigures),
    numberColumn("Days", (entry) => entry.run_days, threeFigures),
    numberColumn("MFU", (entry) => entry.estimate.mfu, percentText),
    numberColumn("Step", (entry) => entry.estimate.step_seconds, secondsText),
    numberColumn("Peak HBM", (entry) => entry.estimate.peak_hbm_bytes, bytesText),
  ];
  const doubt = (entry) => entry.fit === "close" && el("span.warn", " may not fit");
  return new Table([
    { title: "#", number: true, key: (entry) => -entry.rank, cell: (entry) => `${entry.tied_with.includes(1) ? "\u2248 " : ""}${entry.rank}` },
    { title: "Candidate", key: (entry) => entry.label, cell: (entry) => [candidateLink(entry), doubt(entry), el("div.muted", entry.reason)] },
    ...figures.filter((column) => ranked.some(column.key)),
    { title: isPerToken ? "Time of a token" : "Time of a step", bar: true, cell: (entry) => stackedBar(byPlace(entry), length(entry) / longest) },
  ], ranked, { pageSize: 12 });
}
