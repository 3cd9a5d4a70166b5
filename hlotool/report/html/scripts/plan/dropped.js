// The candidates that have no rank, and why.

addView("dropped", `Dropped (${countText(data.dropped.length)})`, (view) => {
  const columns = [
    { title: "Candidate", wide: true, key: (entry) => entry.label, cell: candidateLink },
    { title: "Why", key: (entry) => entry.reason, cell: (entry) => el("div.muted", entry.reason) },
  ];
  const cards = d3.groups(data.dropped, (entry) => entry.status).map(([status, entries]) => (
    card(`${data.droppedTitles[status]} (${countText(entries.length)})`, "", new Table(columns, entries).element)
  ));
  view.element.append(...(cards.length ? cards : [card("No candidate was dropped.")]));
});
