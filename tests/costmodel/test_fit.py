import json

import pytest

import hlotool

GIB = 2**30


def holding(argument_gib, temporary_gib=0):
    """The temporary comes from an opaque call, so nothing can shrink it."""
    return f"""HloModule m
    ENTRY e {{
      x = f32[{round(argument_gib * 1024)},262144] parameter(0)
      t = f32[{round(temporary_gib * 1024)},262144] custom-call(x), custom_call_target="make"
      ROOT y = f32[] custom-call(t), custom_call_target="use"
    }}"""


@pytest.mark.parametrize(
    ("chip", "gib"), [("v4", 30.75), ("v5e", 15.75), ("v5p", 95.74), ("v6e", 31.25), ("7x", 94.75)]
)
def test_usable_hbm_is_what_out_of_memory_errors_give(chip, gib):
    estimate = hlotool.estimate(hlotool.parse(holding(1)), chip=chip)
    assert estimate.usable_hbm_bytes == pytest.approx(gib * GIB)


@pytest.mark.parametrize(
    ("arguments", "temporaries", "fit", "fits_hbm", "shown"),
    [
        (15.7, 0, "fits", True, "fits: "),
        (15.85, 0, "doesn't fit", False, "DOES NOT FIT: "),
        (1, 8, "fits", True, "fits: "),
        (1, 14.5, "close", True, "CLOSE: "),
        (1, 15, "close", False, "CLOSE: "),
        (1, 30, "doesn't fit", False, "DOES NOT FIT: "),
    ],
)
def test_the_verdict_is_as_sure_as_the_bytes(cli, arguments, temporaries, fit, fits_hbm, shown):
    text = holding(arguments, temporaries)
    report = json.loads(cli("analyze", "-", "--chip", "v5e", "--format", "json", stdin=text).stdout)
    low, high = report["peak_hbm_bytes_range"]
    assert arguments * GIB * 0.999 <= low <= report["peak_hbm_bytes"] <= high
    assert (report["fit"], report["fits_hbm"]) == (fit, fits_hbm)
    assert shown in cli("analyze", "-", "--chip", "v5e", stdin=text).stdout


def test_a_compiled_dump_has_the_narrower_range(samples):
    def width(stage):
        estimate = hlotool.estimate(hlotool.load(samples / f"dumps/mlp.{stage}.hlo.xz"))
        low, high = estimate.peak_hbm_bytes_range
        return high - low

    assert 0 < width("compiled") < width("partitioned") / 2


def test_a_chip_file_with_little_hbm_keeps_most_of_it(tmp_path):
    (tmp_path / "small.toml").write_text(f'format = 1\nbase = "v6e"\nhbm_bytes = {GIB // 2}')
    estimate = hlotool.estimate(hlotool.parse(holding(0.25)), chip=tmp_path / "small.toml")
    assert estimate.fit == "fits"
