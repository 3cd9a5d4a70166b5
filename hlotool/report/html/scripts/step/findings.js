// What to change, each with its gain, its place and its remedy.

const FINDINGS_SHOWN = 3;
const FINDING_OPS_NAMED = 2;

data.findings.forEach((finding, index) => {
  finding.key = addSelection(`finding.${index}`, `the ops of finding ${index + 1}`, () => nodesAt(finding.nodes));
});

function findingsCard() {
  const items = firstFew(data.findings, FINDINGS_SHOWN, findingItem, (count) => `Show ${plural(count, "more finding")}`);
  return card("Findings", "What to change, most valuable first. Gains are modelled, per step.", data.findings.length ? items : "Nothing to report.");
}

function findingItem(finding) {
  const { gain_seconds: seconds, gain_bytes: bytes } = finding;
  const gains = [
    seconds > 0 && [finding.gain_is_bound && el("div.muted", "up to"), el("div.gain", secondsText(seconds)), el("div.muted", `${shareText(seconds)} of the step`)],
    bytes > 0 && [el("div.gain", bytesText(bytes)), el("div.muted", "of memory")],
  ];
  return el("div.finding",
    el("div", gains.some(Boolean) ? gains : el("div.muted", "no gain modelled")),
    el("div",
      el("strong", prose(finding.title)),
      el("div", prose(finding.remedy)),
      finding.command && el("div", el("span.muted", "To see the effect: "), code(finding.command, true)),
      el("div.links",
        lineLink(lines[finding.line]),
        finding.scope && el("span.code.muted", finding.scope),
        nodesAt(finding.nodes.slice(0, FINDING_OPS_NAMED)).map((node) => opLink(node)),
        finding.nodes.length > FINDING_OPS_NAMED && selectionLink(finding.key, `all ${plural(finding.nodes.length, "op")}`))));
}
