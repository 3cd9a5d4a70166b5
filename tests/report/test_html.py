from html.parser import HTMLParser

import pytest

import hlotool
from hlotool.report.html import estimate_html
from hlotool.tools.findings import Finding
from hlotool.units import bytes_text, seconds_text
from tests.fixtures.steps import estimated, training_step

MARKUP = "<img src=x onerror=document.title='owned'><!--<script>$title &amp;"
HOSTILE = f"</script>{MARKUP}"
# The width that the exposed-wait colour covers along the timeline's canvas.
RED_COLUMNS = """() => {
  const { data, width } = timeline.canvas.getContext("2d").getImageData(0, 0, timeline.canvas.width, timeline.canvas.height);
  const columns = new Set();
  for (let i = 0; i < data.length; i += 4) if (data[i] === 0xdd && data[i + 1] === 0x3b) columns.add((i / 4) % width);
  return columns.size / (width - GUTTER);
}"""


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


@pytest.mark.browser
def test_a_real_step_shows_every_part(show, cli, samples):
    path = samples / "dumps/transformer_fsdp.compiled.hlo.xz"
    estimate = hlotool.estimate(hlotool.load(path))
    page = show(cli("analyze", path, "--format", "html").stdout)
    figures = page.locator(".figure").all_text_contents()
    assert (figures[0], figures[3]) == (
        seconds_text(estimate.step_seconds),
        bytes_text(estimate.peak_hbm_bytes),
    )
    assert page.locator("main > section h2").first.text_content() == "Findings"
    costliest = max(estimate.ops, key=lambda op: op.step_seconds)
    assert page.locator("#inspector h3").first.text_content() == costliest.name
    assert page.locator("#roofline circle").count() > 20
    assert "recomputation" in page.text_content("#by-phase")
    assert "loop" in column(page, "#by-layer", 1)[0]
    assert column(page, "#by-source", 1)[0].startswith("transformer_model.py:")
    assert column(page, "#memory", 2)[0] == bytes_text(estimate.memory.buffers[0].bytes)
    assert page.evaluate("d3.max(mostBytesByColumn(timeline.x))") == estimate.peak_hbm_bytes

    assert len(column(page, "#ops", 1)) == 15
    page.click("#ops >> text=Show more")
    assert len(column(page, "#ops", 1)) == 115


@pytest.mark.browser
def test_tables_sort_search_and_lead_to_the_graph(show):
    finding = Finding(
        kind="any", title="Slow", remedy="Hurry.", instruction_names=("grad",), gain_seconds=2e-3
    )
    estimate = estimated(training_step())
    page = show(estimate_html(estimate, [finding]))
    page.click("#ops th >> text=Op")
    assert column(page, "#ops", 1) == sorted(op.name for op in estimate.ops)
    page.click("#ops th >> text=Runs")
    assert column(page, "#ops", 4) == ["9", "8", "8", "8", "8", "1", "1"]
    page.fill("#ops input", "MLP recomputation")
    assert column(page, "#ops", 1) == ["again"]
    page.click("#by-source tr:has-text('model.py:20') button")
    assert sorted(column(page, "#ops", 1)) == ["again", "grad"]

    assert page.text_content(".finding .gain") == "2.00 ms"
    page.click("#findings >> text=grad")
    assert set(page.locator(".graph .name").all_text_contents()) == {
        "p",
        "h",
        "again",
        "grad",
        "reduced",
        "out",
    }
    tiles = next(op.cost.tiles for op in estimate.ops if op.name == "grad")
    assert f"{tiles.m} \u00d7 {tiles.n} \u00d7 {tiles.k}" in page.text_content("#inspector")
    page.click(".graph .node:has-text('reduced')")
    assert "all-reduce of 4.00 MiB among 4 devices" in page.text_content("#inspector")


@pytest.mark.browser
def test_one_trip_in_a_million_can_be_zoomed_to_with_its_wait_marked(show):
    estimate = estimated(training_step(1_000_000))
    page = show(estimate_html(estimate, []))
    canvas = page.locator("#timeline canvas")
    canvas.click(position={"x": 700, "y": 10})
    start, end = page.evaluate("timeline.render(), timeline.view")
    assert end - start == pytest.approx(estimate.step_seconds / 1e6, rel=0.1)
    exposed_share = estimate.exposed_collective_seconds / estimate.step_seconds
    assert page.evaluate(RED_COLUMNS) == pytest.approx(exposed_share, abs=0.05)
    canvas.hover(position={"x": 1100, "y": 88})
    assert "Waiting for reduced" in page.text_content("#tooltip")

    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.locator("#timeline").screenshot()  # waits for a frame, by which the wheel has been handled
    assert page.evaluate("timeline.view[1] - timeline.view[0]") < 0.9 * (end - start)
    page.click("#timeline >> text=Whole step")
    assert page.evaluate("timeline.view") == pytest.approx([0, estimate.step_seconds], abs=1e-6)


@pytest.mark.browser
def test_text_from_a_dump_stays_text(show):
    page = show(hostile_page())
    assert page.text_content("h1") == HOSTILE
    assert page.text_content(".finding strong") == HOSTILE
    assert HOSTILE in page.text_content("#summary details")
    page.click(".finding .op-link")
    assert page.locator("#inspector h3").first.text_content() == HOSTILE
    assert f"{HOSTILE}?[2J?.py:10" in page.text_content("#inspector")
    assert page.locator("img").count() == 0
    assert page.title().startswith(HOSTILE)


@pytest.mark.browser
def test_a_step_that_does_nothing_has_a_page_in_both_themes(show):
    page = show(page_of("HloModule idle, is_scheduled=true\nENTRY %m {\n  ROOT %x = f32[] parameter(0)\n}\n"))
    assert page.locator(".figure").first.text_content() == "0 s"
    assert "NaN" not in page.inner_text("main")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.click("#theme")
    dark = page.evaluate(background)
    page.reload()
    page.emulate_media(color_scheme="dark")
    assert light != dark == page.evaluate(background)


@pytest.mark.browser
def test_a_kernel_shows_its_blocks(show, cli, samples):
    page = show(cli("analyze", samples / "dumps/pallas_matmul.compiled.hlo.xz", "--format", "html").stdout)
    tiles = page.locator("#inspector dl").last.locator("dd").all_text_contents()
    # samples/pallas_matmul.py multiplies 32768 / 4 rows by 8192 x 8192 weights, in tiles of 1024.
    assert tiles[0] == "8 \u00d7 8 \u00d7 8"
    assert tiles[1:] == ["bf16[1024,1024] of [8192,8192]"] * 3
