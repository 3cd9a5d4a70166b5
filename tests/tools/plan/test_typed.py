import pytest

from hlotool import HloError
from hlotool.tools.plan.typed import as_meant, typed_values


@pytest.mark.parametrize(
    ("text", "for_build", "for_command"),
    [
        ("2, 4,full", [2, 4, "full"], [2, 4, "full"]),
        ("1e-3,0.50,007,true,True", [0.001, 0.5, "007", "true", True], ["1e-3", "0.50", "007", "true", True]),
        ("[1,2],(4, 8)", [[1, 2], (4, 8)], ["[1,2]", "(4, 8)"]),
        ("'2,4',\"8\",it's,o'clock", ["2,4", "8", "it's", "o'clock"], ["2,4", "8", "it's", "o'clock"]),
        (",--fast", ["", "--fast"], ["", "--fast"]),
        ("3..20,0..8:4", [3, 6, 12, 0, 4, 8], [3, 6, 12, 0, 4, 8]),
    ],
)
def test_values_as_typed(text, for_build, for_command):
    lists = {"name": list(typed_values(text))}
    assert repr(as_meant(lists)["name"]) == repr(for_build)
    assert repr(as_meant(lists, for_command=True)["name"]) == repr(for_command)


@pytest.mark.parametrize("text", ["8..4", "0..8", "1..8:0", "1..99999999:1"])
def test_bad_ranges(text):
    with pytest.raises(HloError, match="can't count through"):
        list(typed_values(text))
