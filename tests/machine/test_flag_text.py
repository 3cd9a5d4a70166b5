import pytest

from hlotool.machine.flag_text import flags_in_environment, from_hint, read_flags, to_hint


@pytest.mark.parametrize(
    "given",
    [
        {"--xla_a": True, "xla_b": 64},
        ["xla_a=true", "--xla_b=64"],
        "xla_a=true xla_b=64",
        "  --xla_a=false --xla_b=64   --xla_a=true\n",
        "--xla_a --xla_b 64",
        "--xla_a='true' --xla_b=\"64\"",
        'LIBTPU_INIT_ARGS="--xla_a=true --xla_b=64"',
        "export LIBTPU_INIT_ARGS=' \\\r\n  --xla_a=true \\\r\n  --xla_b=64 '",
        "LIBTPU_INIT_ARGS: \u201c--xla_a=true --xla_b=64\u201d",
    ],
)
def test_flags_as_people_write_them(given):
    assert read_flags(given) == {"xla_a": "true", "xla_b": "64"}


def test_a_script_may_leave_anything_in_its_environment():
    assert flags_in_environment("None --xla_a=1") == {"xla_a": "1"}
    assert flags_in_environment(None) == flags_in_environment(" ") == {}


def test_any_value_survives_the_comment():
    flags = {"xla_dump_to": "/my files/a,b=%20\n", "empty": ""}
    assert len(to_hint(flags).split()) == 1
    assert from_hint(to_hint(flags)) == flags
