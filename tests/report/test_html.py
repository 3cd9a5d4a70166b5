import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

import hlotool
from hlotool.report.html import estimate_html
from hlotool.report.html.diff import diff_html
from hlotool.report.html.plan import plan_html
from hlotool.tools.findings import Finding
from hlotool.tools.plan.ranking import rank, rankings
from hlotool.tools.plan.results import Plan
from hlotool.units import bytes_text, seconds_text
from tests.fixtures.steps import estimated, training_step, unrolled_step
from tests.tools.plan.test_ranking import GOAL, MACHINE, numbered, trial

MARKUP = "<img src=x onerror=document.title='owned'><!--<script>$title &amp;"
HOSTILE = f"</script>{MARKUP}"
# The width that the exposed-wait colour covers along the timeline's canvas.
RED_COLUMNS = """async (canvas) => {
  await new Promise(requestAnimationFrame);
  const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const columns = new Set();
  for (let i = 0; i < data.length; i += 4) if (data[i] === 0xdd && data[i + 1] === 0x3b) columns.add((i / 4) % width);
  return columns.size / (width - GUTTER);
}"""
ROOT = Path(__file__).parents[2]
VIEWS = ("overview", "timeline", "breakdowns", "ops", "source", "roofline", "memory")
FLAGS = "--xla_tpu_enable_sparse_core_collective_offload_reduce_scatter=true --xla_sc_disjoint_spmem=false"
CLIPPED = """() => [...document.querySelectorAll("main, aside, .table, .listing, td, dd")]
  .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.textContent.slice(0, 80))"""
browser = pytest.mark.browser


@pytest.fixture(scope="module")
def step():
    return hlotool.estimate(hlotool.load(ROOT / "samples/dumps/transformer_fsdp.compiled.hlo.xz"))


@pytest.fixture(scope="module")
def sample(step):
    """Its findings, and after them one with flags and a command, which names an added copy and an argument."""
    added = next(op.name for op in step.ops if op.name.startswith("copy") and not op.source)
    names = (added, step.module.entry.parameters[0].name, step.ops[-1].name)
    mine = Finding(kind="any", title="Mine", remedy=f"Set {FLAGS}.", instruction_names=names)
    return estimate_html(step, [*hlotool.findings(step), mine], source_folders=[ROOT / "samples"])


def page_of(text, findings=(), **options):
    return estimate_html(estimated(text, **options), findings)


def hostile_page():
    module = hlotool.parse(training_step(layer=MARKUP, file=f"{HOSTILE}\\033[2J\\342\\200\\256.py"))
    module.name = module.entry["embed"].name = HOSTILE
    module.notes.append(HOSTILE)
    finding = Finding(kind="any", title=HOSTILE, remedy=HOSTILE, instruction_names=(HOSTILE,))
    return estimate_html(hlotool.estimate(module, chip="v6e"), [finding])


def column(page, section, index):
    return page.locator(f"{section} tbody td:nth-child({index})").all_text_contents()


def on_page(seconds):
    return seconds_text(seconds).replace("us", "\u00b5s")


def in_view(page):
    return page.evaluate("stretchInView()")


def focus(page):
    """The focused element's text, which must be outlined."""
    outline, text = page.evaluate(
        "[getComputedStyle(document.activeElement).outlineStyle, document.activeElement.textContent]"
    )
    assert outline != "none"
    return text


def fact(page, term):
    return page.locator(f"#details dt:text-is('{term}') + dd").text_content()


def tags(text):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(text)
    return found


def test_the_page_links_to_nothing_and_forbids_every_request():
    found = tags(page_of(training_step()))
    links = [value for _, attributes in found for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith(("#", "data:")) for link in links)
    policy = next(a["content"] for _, a in found if a.get("http-equiv") == "Content-Security-Policy")
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy


def test_a_dump_adds_no_tag_and_no_control_character():
    text = hostile_page()
    assert tags(text) == tags(page_of(training_step()))
    assert not any(escape in text for escape in ("\x1b", "\\u001b", "\u202e", "\\u202e"))


def test_the_page_does_not_grow_with_trip_counts():
    assert len(page_of(training_step(1_000_000))) < len(page_of(training_step(10))) + 1000


@pytest.mark.parametrize(
    ("options", "start"),
    [
        (["-o", "a.HTML"], "<!doctype"),
        (["-o", "a.html", "--format", "json"], "{"),
        (["-o", "a.json"], "{"),
        (["-o", "a.txt"], None),
    ],
)
def test_the_output_s_name_asks_for_a_page_unless_a_format_is_given(
    cli, tmp_path, monkeypatch, options, start
):
    monkeypatch.chdir(tmp_path)
    Path("step.hlo").write_text(training_step())
    for command, text in ((["analyze", "step.hlo"], "v6e"), (["diff", "step.hlo", "step.hlo"], "Before")):
        cli(*command, "--chip", "v6e", *options)
        assert Path(options[1]).read_text().startswith(start or text)


def test_source_is_in_the_page_only_on_request(cli, tmp_path):
    (tmp_path / "model.py").write_text("secret = 1\n" * 30)
    (dump := tmp_path / "step.hlo").write_text(training_step(file=str(tmp_path / "model.py")))
    assert "secret" not in cli("analyze", dump, "--format", "html").stdout
    asked = cli("analyze", dump, "--format", "html", "--source", tmp_path)
    assert "secret" in asked.stdout
    assert f"The page holds {tmp_path / 'model.py'}." in asked.stderr
    assert cli("analyze", dump, "--source", tmp_path).exit_code == 2


@browser
def test_each_buffer_at_the_peak_has_a_line_or_an_argument_s_name(show, sample, step):
    page = show(sample, "view=memory")
    assert page.evaluate("d3.max(mostBytesByColumn(d3.scaleLinear([0, WHOLE_STEP], [0, 999])))") == (
        step.peak_hbm_bytes
    )
    rows = column(page, "#memory", 1)
    assert all(re.search(r"state\[|tokens|targets|\.py:\d+", row) for row in rows), rows
    # What the scan stacks for the backward pass is each layer's input: the sum on the last line of `layer`.
    stacked = page.locator("#memory tr:has-text('bf16[16,2,1024,2048]') .line-link")
    assert stacked.first.text_content() in ("transformer_model.py:66", "transformer_model.py:71")


@browser
def test_a_gain_that_is_only_a_bound_says_so(show):
    bound = Finding(
        kind="any", title="Slow", remedy="Less.", instruction_names=(), gain_seconds=1e-6, gain_is_bound=True
    )
    timed = Finding(kind="any", title="Slow", remedy="Less.", instruction_names=(), gain_seconds=1e-6)
    page = show(page_of(training_step(), [bound, timed]))
    assert ["up to" in text for text in page.locator(".finding").all_inner_texts()] == [True, False]


def test_a_finding_leads_to_ops_with_a_line_and_lists_as_many_as_it_says(show, sample):
    page = show(sample)
    page.click("#overview .more")
    assert page.evaluate("data.findings.every((finding) => nodes[finding.nodes[0]].stack.length)")
    page.locator(".finding").last.locator(".op-link").first.click()
    assert re.match(r"\w+\.py:\d+.*nearest neighbour", fact(page, "Source"))
    page.locator(".finding").last.get_by_text("all 3 ops").click()
    assert len(column(page, "#ops", 1)) == 3


@browser
def test_the_address_holds_the_view_and_back_gives_the_one_before(show, sample):
    page = show(sample, "view=ops")
    page.fill("#ops input", "matmul backward")
    first, second = page.locator("#ops .op-link").all_text_contents()[:2]
    page.click(f"#ops >> text='{first}'")
    page.click(f"#ops >> text='{second}'")
    page.click("text=Show in timeline")
    stretch = in_view(page)
    page.reload()
    assert (page.text_content("#details h2"), in_view(page)) == (second, stretch)
    assert page.is_visible("#timeline")
    page.go_back()
    page.go_back()
    assert (page.text_content("#details h2"), page.input_value("#ops input")) == (first, "matmul backward")
    page.evaluate("location.hash = 'view=no&op=no&t=1_x&only=no&line=no'")
    page.wait_for_selector("#overview")


@browser
def test_the_keyboard_reaches_every_view_keeps_its_focus_and_moves_the_timeline(show, sample, step):
    page = show(sample)
    press = page.keyboard.press
    for number, view in enumerate(VIEWS, 1):
        press(str(number))
        assert page.is_visible(f"#{view} section")
    press("3")
    press("Tab")
    press("Enter")
    assert focus(page) == "Scope"
    page.locator("#breakdowns button.twisty").first.focus()
    press("Enter")
    assert focus(page) in ("\u25b8", "\u25be")

    press("4")
    link = page.locator("#ops .op-link").first
    link.focus()
    press("Enter")
    assert focus(page) == link.text_content() == page.text_content("#details h2:focus")
    press("Escape")
    assert focus(page) == link.text_content()
    assert page.is_hidden("#details")

    press("2")
    for key, shares in (
        ("w", (1 / 6, 5 / 6)),
        ("d", (0.8 / 3, 2.8 / 3)),
        ("a", (1 / 6, 5 / 6)),
        ("s", (0, 1)),
    ):
        press(key)
        assert in_view(page) == pytest.approx([share * step.step_seconds for share in shares], rel=1e-3)
    chosen = []
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        press(key)
        chosen.append(page.text_content("#details h2"))
    assert chosen[1] == chosen[3] != chosen[2]


@browser
def test_search_finds_the_fusions_that_hold_a_reduce_scatter(show, samples):
    step = hlotool.estimate(hlotool.load(samples / "dumps/ffn_sequence_parallel.compiled.hlo.xz"))
    holders = [op for op in step.ops if op.cost.transfer and op.cost.transfer.kind == "reduce-scatter"]
    assert holders
    assert all(op.instruction.opcode == "fusion" for op in holders)
    page = show(estimate_html(step, []), "view=ops")
    page.fill("#ops input", "reduce-scatter")
    assert page.text_content("#ops .count").startswith(f"{len(holders)} op")


@browser
def test_a_click_on_the_timeline_opens_details_beside_it_and_keeps_its_trip(show):
    estimate = estimated(training_step(8))
    page = show(estimate_html(estimate, []), "view=timeline")
    canvas = page.locator("#timeline canvas").first
    before = canvas.bounding_box()
    # Late in a trip, the TensorCore waits for the all-reduce.
    x = 112 + 5.85 / 8 * (before["width"] - 112)
    canvas.click(position={"x": x, "y": page.evaluate("layOutLanes().get('wait').top + 5")})
    after, panel = canvas.bounding_box(), page.locator("#details").bounding_box()
    assert after["y"] - before["y"] < 60
    assert panel["x"] > after["x"] + after["width"]
    trip = fact(page, "This run")
    assert "trip 6 of 8" in trip
    page.click("text=Show in timeline")
    assert 0.6 < sum(in_view(page)) / 2 / estimate.step_seconds < 0.75
    page.click(".graph .node:has-text('grad')")
    assert "trip 6 of 8" in fact(page, "This run")


@browser
def test_parts_of_the_model_are_totalled_by_phase_and_layers_are_one_row(show):
    estimate = estimated(unrolled_step(12))
    page = show(estimate_html(estimate, []))
    each = {op.name: op.step_seconds for op in estimate.ops}
    assert column(page, "#overview", 1) == ["experts", "attention", "optimizer"]
    assert column(page, "#overview", 5)[:2] == [on_page(12 * each[name]) for name in ("up.0", "query.0")]
    assert column(page, "#overview", 6)[0] == on_page(each["grad"] + each["moved"])
    page.keyboard.press("3")
    assert "layer_*" in column(page, "#breakdowns", 1)[0]
    page.keyboard.press("4")
    assert len(column(page, "#ops", 1)) == 5
    assert column(page, "#ops", 2)[0] == "model.py:12layer_*/experts"
    page.locator("#ops button.twisty").first.click()
    assert len(column(page, "#ops", 1)) == 5 + 12


@browser
def test_a_point_under_a_large_circle_can_be_picked_and_the_roofline_zooms(show, sample):
    page = show(sample, "view=roofline")
    hidden = """(circles) => {
      const at = (c) => [c.cx.baseVal.value, c.cy.baseVal.value];
      const apart = (a, b) => Math.hypot(at(a)[0] - at(b)[0], at(a)[1] - at(b)[1]);
      const small = circles.find((c) => circles.every((o) => o === c || apart(c, o) > 2)
        && circles.some((o) => apart(c, o) + c.r.baseVal.value < o.r.baseVal.value + 2 && o !== c));
      return [nodes[small.__data__.nodes[0]].name, ...at(small)];
    }"""
    name, x, y = page.locator("#roofline circle").evaluate_all(hidden)
    page.click("#roofline svg", position={"x": x, "y": y})
    assert page.text_content("#details h2") == name
    spread = "(circles) => d3.deviation(circles, (circle) => circle.cy.baseVal.value)"
    before = page.locator("#roofline circle").evaluate_all(spread)
    page.keyboard.press("w")
    assert page.locator("#roofline circle").evaluate_all(spread) == pytest.approx(1.5 * before, rel=1e-3)


@browser
def test_a_figure_has_one_value_wherever_it_stands(show, sample, step):
    page = show(sample)
    figures = page.locator(".figure").all_text_contents()
    assert (figures[0], figures[4]) == (seconds_text(step.step_seconds), bytes_text(step.peak_hbm_bytes))
    assert figures[1:3] == [f"{step.mfu:.1%}", f"{step.tokens_per_second_per_chip:,.0f}"]
    assert f"of {bytes_text(step.usable_hbm_bytes)}" in page.text_content(".figures")
    page.click("#overview .more")
    shares = re.findall(r"recomputation (?:takes|[\d.]+ ms,) ([\d.]+%)", page.text_content("#overview"))
    assert len(shares) == 2
    assert shares[0] == shares[1]
    row = page.locator("#overview tbody tr").first
    _, seconds, share, *_, count = row.locator("td").all_text_contents()
    row.locator("button").click()
    assert re.fullmatch(
        rf"{count} ops in \d+ rows: {seconds}, {share} of the step", page.text_content(".count")
    )


@browser
def test_and_more_shows_the_rest_and_a_thin_bar_has_a_tip(show, sample, step):
    loop = step.module.entry.find("while")[0]
    page = show(sample, f"view=timeline&op={loop.operands[0].name}")
    reads = page.locator("#details dt:text-is('Reads') + dd")
    more = int(re.search(r"and (\d+) more", reads.text_content())[1])
    reads.locator(".more").click()
    assert reads.locator(".op-link").count() == 3 + more
    middle = page.evaluate("layOutLanes().get('tensorcore').top + 20")
    # In the whole step, no op of a layer is three pixels wide.
    page.locator("#timeline canvas").first.hover(position={"x": 200, "y": middle})
    assert re.search(r"this run.*trip \d+ of 16", page.text_content("#tooltip"))


@browser
def test_at_800_pixels_nothing_is_cut_and_a_flag_is_one_piece(show, sample, step):
    page = show(sample, f"op={max(step.ops, key=lambda op: len(op.name)).name}", width=800)
    page.click("#overview .more")
    flags = page.locator(".finding").last.locator("code")
    assert flags.locator("span").evaluate_all("(all) => all.every((each) => each.offsetHeight < 25)")
    flags.locator("span").first.click()
    assert page.evaluate("String(getSelection())") == FLAGS
    for number, view in enumerate(VIEWS, 1):
        page.keyboard.press(str(number))
        assert page.evaluate(CLIPPED) == []
        assert "\u2026" not in page.text_content(f"#{view}")


@browser
def test_the_source_has_time_and_memory_in_its_margin(show, sample, step):
    page = show(sample, "view=ops&q=model.py:65")
    page.locator("#ops .line-link:visible").first.click()
    memory, time, _, number, text = page.locator(".listing .chosen > span").all_text_contents()
    assert (number, text) == ("65", (ROOT / "samples/transformer_model.py").read_text().splitlines()[64])
    own = sum(op.step_seconds for op in step.ops if str(op.source) == "transformer_model.py:65")
    # The rest is the rms_norm that it calls, and the copies that serve it.
    assert own <= float(time.removesuffix(" ms")) / 1e3 < 1.15 * own
    assert memory.endswith("MiB")


@browser
def test_tables_sort_and_an_op_shows_its_neighbours_and_tiles(show):
    estimate = estimated(training_step())
    page = show(estimate_html(estimate, []), "view=ops")
    page.click("#ops th >> text=Op")
    assert page.locator("#ops .op-link").all_text_contents() == sorted(op.name for op in estimate.ops)
    page.click("#ops th >> text=Runs")
    assert column(page, "#ops", 5) == ["9", "8", "8", "8", "8", "1", "1"]
    page.click("#ops >> text='grad'")
    assert set(page.locator(".graph .name").all_text_contents()) == {"h", "again", "grad", "reduced", "out"}
    tiles = next(op.cost.tiles for op in estimate.ops if op.name == "grad")
    assert f"{tiles.m} \u00d7 {tiles.n} \u00d7 {tiles.k}" in page.text_content("#details")
    page.click(".graph .node:has-text('reduced')")
    assert "all-reduce of 4.00 MiB among 4 devices" in fact(page, "Transfer")


@browser
def test_one_trip_in_a_million_can_be_zoomed_to_with_its_wait_marked(show):
    estimate = estimated(training_step(1_000_000))
    page = show(estimate_html(estimate, []), "view=timeline")
    canvas = page.locator("#timeline canvas").first
    canvas.click(position={"x": 700, "y": 10})
    start, end = in_view(page)
    assert end - start == pytest.approx(estimate.step_seconds / 1e6, rel=0.1)
    exposed_share = estimate.exposed_collective_seconds / estimate.step_seconds
    assert canvas.evaluate(RED_COLUMNS) == pytest.approx(exposed_share, abs=0.05)
    canvas.hover(position={"x": 1100, "y": page.evaluate("layOutLanes().get('wait').top + 5")})
    assert "Waiting for reduced" in page.text_content("#tooltip")

    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    canvas.screenshot()  # waits for a frame, by which the wheel has been handled
    assert in_view(page)[1] - in_view(page)[0] < 0.9 * (end - start)
    page.click("#timeline button:text('Whole step')")
    assert in_view(page) == [0, estimate.step_seconds]


@browser
def test_text_from_a_dump_stays_text(show):
    page = show(hostile_page())
    assert page.text_content("h1") == HOSTILE
    assert page.text_content(".finding strong") == HOSTILE
    assert HOSTILE in page.text_content("#overview details")
    page.click(".finding .op-link")
    page.reload()
    assert page.text_content("#details h2") == HOSTILE
    page.click("#details .line-link")
    assert page.text_content("#source h2") == f"{HOSTILE}?[2J?.py:10"
    for number in range(len(VIEWS)):
        page.keyboard.press(str(number + 1))
    assert page.locator("img").count() == 0
    assert page.title().startswith(HOSTILE)


@browser
def test_a_step_that_does_nothing_has_every_view_in_both_themes(show):
    page = show(page_of("HloModule idle, is_scheduled=true\nENTRY %m {\n  ROOT %x = f32[] parameter(0)\n}\n"))
    assert page.locator(".figure").first.text_content() == "0 s"
    for key in ("2", "w", "ArrowRight", *"34567"):
        page.keyboard.press(key)
    assert "NaN" not in page.text_content("main")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.click("#theme")
    assert light != page.evaluate(background)


@browser
def test_a_kernel_shows_its_blocks(show, samples):
    estimate = hlotool.estimate(hlotool.load(samples / "dumps/pallas_matmul.compiled.hlo.xz"))
    page = show(
        estimate_html(estimate, []), f"op={next(op.name for op in estimate.ops if op.cost.is_kernel)}"
    )
    tiles = page.locator("#details h3:text('Tiles') + dl dd").all_text_contents()
    # samples/pallas_matmul.py multiplies 32768 / 4 rows by 8192 x 8192 weights, in tiles of 1024.
    assert tiles == ["8 \u00d7 8 \u00d7 8", *["bf16[1024,1024] of [8192,8192]"] * 3]


@browser
def test_a_diff_shows_what_grew_and_leads_to_its_ops(show):
    diff = hlotool.diff(estimated(training_step(8)), estimated(training_step(16)))
    page = show(diff_html(diff))
    assert page.locator(".figure.bad").first.text_content() == f"+{on_page(diff.delta_seconds)}"
    page.click("#overview button:text('all-reduce')")
    assert column(page, "#changes", 1) == ["retimed: all-reduce, backwardruns 8 -> 16"]
    assert column(page, "#changes", 6) == [f"+{on_page(diff.by_family['all-reduce'])}"]


@browser
def test_a_plan_shows_its_ranking_its_frontier_and_what_was_dropped(show):
    # The second is slower but cheaper than the first, the third loses to it in both, and the last is too large.
    trials = [trial(1), trial(2, tokens=400), trial(3, tokens=400), trial(1, gib=64)]
    candidates = numbered(trials)
    ranked, dropped = rank(candidates, trials, {}, GOAL)
    found = tuple(rankings(candidates, ranked, dropped, GOAL))
    entries = {"ranked": tuple(ranked), "dropped": tuple(dropped), "rankings": found}
    page = show(plan_html(Plan(machine=MACHINE, fixed_choices={}, notes=(HOSTILE,), **entries)))
    assert page.locator(".candidate-link").all_text_contents() == ["a=4 n=1", "a=4 n=2", "a=4 n=0"]
    assert column(page, "#ranking", 3) == ["200", "133", "100"]
    assert page.locator(".chart text:text-matches('^#')").all_text_contents() == ["#3", "#1"]
    assert HOSTILE in page.text_content("#ranking")
    page.locator(".chart circle").last.click()
    assert (page.text_content("#details h2"), fact(page, "Step")[:6]) == ("a=4 n=1", "2.00 s")
    page.keyboard.press("2")
    assert column(page, "#dropped", 1) == ["a=4 n=3"]
