// What to change, each with its gain, its place and its remedy.

const FINDINGS_SHOWN = 4;
const FINDING_OPS_NAMED = 3;

function showFindings() {
  const items = data.findings.map(findingItem);
  const rest = items.splice(FINDINGS_SHOWN);
  const more = button(`Show ${plural(rest.length, "more finding")}`, () => more.replaceWith(...rest));
  section("findings").append(items.length ? el("div", items, rest.length > 0 && more) : el("div", "Nothing to report."));
}

function findingItem(finding) {
  const gains = [
    finding.seconds > 0 && [el("div.gain", secondsText(finding.seconds)), el("div.muted", `${shareText(finding.seconds)} of the step`)],
    finding.bytes > 0 && [el("div.gain", bytesText(finding.bytes)), el("div.muted", "of memory")],
  ];
  const named = finding.nodes.map((index) => nodes[index]);
  const all = button(`all ${countText(named.length)} ops`, () => events.call("filter", null, finding.title, named), ".plain.link");
  return el("div.finding",
    el("div", gains.some(Boolean) ? gains : el("div.muted", "no gain modelled")),
    el("div",
      el("strong", finding.title),
      el("div", finding.remedy),
      el("div.where",
        finding.source && el("span.code.muted", finding.source),
        named.slice(0, FINDING_OPS_NAMED).map((node) => opLink(node)),
        named.length > FINDING_OPS_NAMED && all)));
}
