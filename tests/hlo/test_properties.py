"""Seeded properties: printing then parsing changes nothing, and damage gives only our own error."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxlib import _hlo

import hlotool
from hlotool.hlo import Builder, HloError, Layout, Module, Shape, parse, verify


@st.composite
def arrays(draw):
    dims = tuple(draw(st.lists(st.integers(1, 9), max_size=4)))
    order = tuple(draw(st.permutations(range(len(dims)))))
    details = draw(st.sampled_from(["", "T(8,128)", "T(8,128)(2,1)S(1)", "S(5)"]))
    layout = Layout(order, details) if dims else None
    return Shape(draw(st.sampled_from(["f32", "bf16", "s8", "f8e4m3fn", "u32"])), dims, layout)


@given(st.recursive(arrays(), lambda inner: st.lists(inner, max_size=7).map(Shape.tuple_of)))
def test_shapes_survive_printing(shape):
    assert Shape.parse(str(shape)) == shape


@st.composite
def modules(draw):
    module = Module("m")
    module.entry = module.add_computation("main")
    b = Builder(module.entry)
    values = [b.parameter(draw(arrays()), name=draw(st.sampled_from(["p", "add", "a-b..c"])))]
    for _ in range(draw(st.integers(0, 12))):
        x = draw(st.sampled_from(values))
        text = draw(st.text('ab ,={}()/*%"\\', max_size=8)).replace("\\", "\\\\").replace('"', '\\"')
        noted = {"metadata": f'{{op_name="{text}"}}'}
        makers = [
            lambda x=x, noted=noted: b.op("add", x, x, **noted),
            lambda x=x: b.op("transpose", x, dimensions=list(reversed(range(x.shape.rank)))),
            lambda x=x: b.reshape(x, [x.shape.element_count]),
            lambda x=x: b.element(b.op("tuple", *[x] * 7), 6),
            lambda x=x: b.full(x.shape, 1),
        ]
        values.append(draw(st.sampled_from(makers))())
    module.entry.root = draw(st.sampled_from(values))
    return module


@given(modules())
@settings(max_examples=80)
def test_print_then_parse_changes_nothing(module):
    text = str(module)
    again = parse(text)
    verify(again)
    assert str(again) == text
    assert [i.attrs for i in again.entry] == [i.attrs for i in module.entry]
    _hlo.hlo_module_from_text(text)


def damage(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(tokens))
        number = rng.choice([i for i, token in enumerate(tokens) if token.isdigit()])
        match rng.randrange(5):
            case 0:
                del tokens[at : at + rng.randint(1, 4)]
            case 1:
                tokens[at] = rng.choice(tokens)
            case 2:
                tokens.insert(at, rng.choice('{}()[]",=\n\\/%-'))
            case _:
                tokens[number] = rng.choice(["0", "1", "7", "-1", "99999999999"])
    return "".join(tokens)


@pytest.mark.parametrize(
    "name", ["scan_counted_once", "scan_counted_once.pre", "surprise_all_gather", "exposed_all_gather"]
)
def test_damaged_text_is_timed_or_refused(faults, name):
    text, rng = (faults / f"{name}.hlo").read_text(), random.Random(name)
    refused = 0
    for _ in range(150):
        try:
            assert hlotool.estimate(parse(damage(text, rng)), chip="v5e").to_dict()["step_seconds"] >= 0
        except HloError:
            refused += 1
    assert 0 < refused < 150
