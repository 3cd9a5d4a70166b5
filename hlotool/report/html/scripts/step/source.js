// Time and memory by source line: a table and, for the files that the user put in the page, a listing.

const linesByPlace = new Map(lines.map((line) => [line.place, line]));
for (const line of lines) {
  line.key = addSelection(line.place, lineText(line), () => ops.map((op) => op.node).filter((node) => node.stack.includes(line)));
}

addView("source", "Source", (view) => {
  const weighty = lines.filter((line) => line.seconds || line.bytes);
  if (!weighty.length) {
    view.element.append(card("Source", "This dump has no source lines that can be trusted. Layers shows its scopes."));
    return;
  }
  const hasCalls = stacks.some((stack) => stack.length > 1);
  const table = new Table([
    { title: "Line", key: (line) => line.place, cell: (line) => [lineLink(line), " ", el("span.muted", line.within)] },
    ...(hasCalls ? [numberColumn("Itself", (line) => line.ownSeconds, secondsText)] : []),
    ...timeColumns(weighty, hasCalls ? "With calls" : "Itself"),
    numberColumn("Peak HBM", (line) => line.bytes, bytesText),
    { title: "Ops", number: true, cell: (line) => line.seconds > 0 && selectionLink(line.key) },
  ], weighty, { sortBy: "Itself", pageSize: 15 });
  const chosen = el("div");
  view.element.append(chosen, card("By source line", "Times are per step.", phaseLegend(), table.element));

  const listed = weighty.filter((line) => files.has(line.file));
  store.watch(["line"], (state) => {
    const line = linesByPlace.get(state.line) ?? d3.greatest(listed.length ? listed : weighty, (each) => each.ownSeconds);
    const hadFocus = view.element.contains(document.activeElement);
    chosen.replaceChildren(lineCard(line, listed));
    const row = chosen.querySelector(".listing .chosen");
    if (row) row.parentNode.scrollTop = row.offsetTop - row.parentNode.clientHeight / 3;
    if (shownView() === view) main.scrollTop = 0;
    if (hadFocus) (chosen.querySelector(".files [aria-current]") ?? view.element).focus({ preventScroll: true });
  });
});

function lineCard(line, listed) {
  const figures = [
    `${secondsText(line.seconds)} per step with its calls, ${shareText(line.seconds)}`,
    line.bytes > 0 && `, and ${bytesText(line.bytes)} of HBM at the peak`, ". ",
    files.has(line.file) && "A pale bar is mostly time in a line's calls. ", line.seconds > 0 && selectionLink(line.key, "List its ops"),
  ];
  const tabs = d3.groups(listed, (each) => each.file).map(([file, within]) => Object.assign(
    button(fileAndLine(file), () => store.go({ line: d3.greatest(within, (each) => each.seconds).place })),
    { title: file, ariaCurrent: file === line.file ? "true" : null },
  ));
  const absent = ["The page holds no text of this file. To see it line by line, add ", code("--source DIR"), " with the folder that it is in."];
  return card(el("span.code.path", line.place), figures,
    tabs.length > 0 && el("div.toolbar.files", tabs),
    files.has(line.file) ? listing(line) : el("div.muted", absent));
}

function listing(chosen) {
  const here = new Map(lines.filter((line) => line.file === chosen.file).map((line) => [line.number, line]));
  const longest = d3.max(here.values(), (line) => line.ownSeconds) || summary.seconds;
  const rows = files.get(chosen.file).map((text, index) => {
    const line = here.get(index + 1);
    return el(line === chosen ? "div.chosen" : "div",
      el("span.number", line?.bytes > 0 && bytesText(line.bytes)),
      el("span.number", line?.seconds > 0 && selectionLink(line.key, secondsText(line.seconds))),
      el(line?.ownSeconds < line?.seconds / 2 ? "span.caller" : "span", line?.seconds > 0 && stackedBar(Object.entries(line.phases), Math.min(line.seconds / longest, 1))),
      el("span.number.muted", String(index + 1)),
      el("span.text", text));
  });
  const heading = el("div.heading", el("span.number", "Peak HBM"), el("span.number", "Per step"), el("span", "By phase"));
  return el("div.listing.code", { tabIndex: 0, role: "group", ariaLabel: "The file" }, heading, rows);
}
