import itertools
import json
from collections import defaultdict

import pytest

import hlotool
from hlotool.report import perfetto
from tests.fixtures.steps import estimated, training_step, with_transfer_around_the_loop


def tracks_of(text):
    """Checks the format's rules on the way: named threads, and on each, slices in order that never overlap."""
    events = json.loads(text)["traceEvents"]
    titles = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        assert event["ph"] in "MXC" and event.get("ts", 0) >= 0 and event.get("dur", 0) >= 0
        if event["ph"] == "X":
            tracks[titles[event["tid"]]].append(event)
        elif event["ph"] == "C":
            tracks["HBM"].append(event)
    for title, slices in tracks.items():
        for a, b in itertools.pairwise(slices):
            assert round(a["ts"] * 1000) + round(a.get("dur", 0) * 1000) <= round(b["ts"] * 1000), title
    return tracks


def seconds(slices):
    return sum(event["dur"] for event in slices) / 1e6


@pytest.mark.parametrize("trips", [0, 1, 4, 5, 1_000_000])
def test_tracks_add_up_however_many_trips_are_folded(trips):
    estimate = estimated(training_step(trips))
    tracks = tracks_of(perfetto.estimate_trace(estimate))
    waits = seconds(tracks["Exposed waits"])
    assert waits == pytest.approx(estimate.exposed_collective_seconds, rel=1e-3)
    assert waits + seconds(tracks["TensorCore"]) == pytest.approx(estimate.step_seconds, rel=1e-3)
    if trips:  # the peak is in the loop's body
        assert max(event["args"]["bytes"] for event in tracks["HBM"]) == estimate.peak_hbm_bytes


def test_a_long_loop_shows_its_ends_and_does_not_grow():
    short, long = (perfetto.estimate_trace(estimated(training_step(trips))) for trips in (10, 1_000_000))
    assert len(json.loads(short)["traceEvents"]) == len(json.loads(long)["traceEvents"])
    assert [e["name"] for e in tracks_of(short)["Loops and calls"] if "condition" not in e["name"]] == [
        "layers, trip 1 of 10",
        "layers, trip 2 of 10",
        "layers, trips 3 to 9 of 10",
        "layers, trip 10 of 10",
    ]


def test_a_full_trace_folds_the_rest(monkeypatch):
    monkeypatch.setattr(perfetto, "_MOST_SLICES", 0)
    estimate = estimated(training_step())
    tracks = tracks_of(perfetto.estimate_trace(estimate))
    assert tracks["Loops and calls"][-1]["name"] == "layers, trips 1 to 8 of 8"
    assert seconds(tracks["TensorCore"] + tracks["Exposed waits"]) == pytest.approx(
        estimate.step_seconds, rel=1e-3
    )


def test_transfers_that_overlap_get_a_track_each():
    estimate = estimated(with_transfer_around_the_loop(training_step()), chip="7x")
    tracks = tracks_of(perfetto.estimate_trace(estimate))
    assert [event["name"] for event in tracks["ICI"]] == ["sync"]
    assert tracks["ICI (2)"][0]["args"]["source"] == "model.py:21"


def test_analyze_writes_the_trace_of_a_real_step(cli, samples):
    path = samples / "dumps/transformer_fsdp.compiled.hlo.xz"
    tracks = tracks_of(cli("analyze", path, "--format", "perfetto").stdout)
    step = hlotool.estimate(hlotool.load(path)).step_seconds
    assert seconds(tracks["TensorCore"] + tracks["Exposed waits"]) == pytest.approx(step, rel=0.01)
