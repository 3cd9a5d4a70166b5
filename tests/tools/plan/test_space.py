import math

import pytest

from hlotool import HloError
from hlotool.machine.machine import resolve_machine
from hlotool.tools.plan.space import candidates, offered
from hlotool.xla.planning.source import Menu, read_axes, read_choices


def layouts(axes, max_axes=None, choices=None, chip="v5p", topology="4x4x4", slices=1):
    machine = resolve_machine(None, chip=chip, topology=topology, slices=slices)
    return candidates({"": machine}, read_axes(axes), choices or {}, max_axes)


def test_every_division_is_tried_once_with_every_choice():
    found = layouts(list("abc"), choices={"batch": (1, 2)})
    assert len({str(c) for c in found}) == len(found) == 2 * math.comb(6 + 2, 2)  # six 2s among three axes
    assert all(math.prod(c.mesh.values()) == 64 and list(c.mesh) == list("abc") for c in found)


def test_sizes_and_mixtures_can_be_limited():
    assert [str(c) for c in layouts({"a": None, "b": [1, 3, 4]})] == ["a=64", "a=16 b=4"]
    assert [str(c) for c in layouts(list("ab"), max_axes=1)] == ["a=64", "b=64"]
    with pytest.raises(HloError, match="can't be laid out on the 64 devices"):
        layouts({"a": [3], "b": None})


def test_each_axis_gets_a_turn_across_slices():
    found = layouts({"data": [2], "fsdp": None}, slices=4)
    assert [(list(c.mesh), c.across_slices) for c in found] == [
        (["data", "fsdp"], {"data": 2, "fsdp": 2}),
        (["fsdp", "data"], {"fsdp": 4}),
    ]


def test_an_axis_that_slices_would_cut_unevenly_does_not_cross_them():
    assert [c.across_slices for c in layouts({"a": [6], "b": None}, topology="2x2x3", slices=4)] == [{"b": 4}]


def test_each_axis_gets_a_turn_on_the_die_to_die_link():
    found = layouts({"tensor": [2], "fsdp": None}, chip="7x", topology="2x2x1")
    assert [str(c) for c in found] == ["tensor=2 fsdp=4(chip)", "fsdp=4 tensor=2(chip)"]


@pytest.mark.parametrize("axes", ["fsdp", ["a", "a"], [1], {"a": []}, {"a": [0]}, {"a": [1.5]}])
def test_bad_axes(axes):
    with pytest.raises(HloError, match="doesn't list mesh axes"):
        read_axes(axes)


@pytest.mark.parametrize("choices", [["batch"], {"batch": 8}, {"batch": []}, {"model": "8b"}])
def test_bad_choices(choices):
    with pytest.raises(HloError, match="doesn't list choices"):
        read_choices(choices)


def test_values_that_are_not_plain_get_distinct_labels():
    assert list(read_choices({"f": [None, abs, lambda: 1, lambda: 2]})["f"]) == [
        None,
        "abs",
        "<lambda>",
        "<lambda>#4",
    ]


def test_the_callers_axes_and_choices_are_checked_against_the_script():
    menu = Menu({"a": None, "b": (1, 2)}, {"size": ("8", "70")}, ("size", "depth"), ("size",))
    assert offered(menu, {"a": (4,)}, {"size": [8]}) == ({"a": (4,), "b": (1, 2)}, {"size": ("8",)})
    for changed, axes, choices, message in [
        (menu, {"c": None}, {}, "no axis 'c'"),
        (menu, {}, {"width": [1]}, "no argument 'width'"),
        (Menu({}, {}, None, ()), {}, {}, "no mesh axes"),
        (Menu({"a": None}, {}, ("size",), ("size",)), {}, {}, "needs 'size'"),
    ]:
        with pytest.raises(HloError, match=message):
            offered(changed, axes, choices)
