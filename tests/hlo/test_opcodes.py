import re

import pytest
from jaxlib import _hlo

from hlotool.hlo import HloError, opcodes, parse, verify
from hlotool.hlo.instruction import Effects

SPELT_OUT = {
    "clz": "count-leading-zeros",
    "cos": "cosine",
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "optimization-barrier": "opt-barrier",
    "population-count": "popcnt",
    "sin": "sine",
    "top-k": "topk",
}
WORDS = ["-".join(re.findall("[A-Z][^A-Z]*", name)).lower() for name in dir(_hlo.HloOpcode) if name[0] == "k"]
INSTALLED = {opcodes.synchronous(SPELT_OUT.get(words, words)) for words in WORDS}


def module(instruction):
    return parse(f"""HloModule m, num_partitions=2
    sum {{ x = f32[] parameter(0) y = f32[] parameter(1) ROOT s = f32[] add(x, y) }}
    noisy {{ x = f32[4,8] parameter(0) ROOT r = f32[4,8] custom-call(x), custom_call_has_side_effect=true }}
    ENTRY e {{ a = f32[4,8] parameter(0) roots = s32[1] parameter(1) ROOT r = {instruction} }}""")


def test_every_opcode_of_the_installed_jaxlib_has_a_row():
    assert len(INSTALLED) > 100
    assert INSTALLED - opcodes.ROWS.keys() == set()


def test_rows_have_every_attribute_that_xla_takes():
    # XLA's parser checks these opcodes' shapes before it looks at attributes.
    for opcode in sorted(INSTALLED - {"async", "conditional", "tuple"}):
        row = opcodes.ROWS[opcode]
        count = {"infeed": 1, "recv": 1, "outfeed": 2, "send": 2}.get(opcode, row.operands)
        operands = "0" if opcode in ("parameter", "constant") else ", ".join(["a"] * count)
        with pytest.raises(RuntimeError, match="Allowed attributes") as refusal:
            _hlo.hlo_module_from_text(f"e {{ a = f32[] parameter(0) r = f32[] {opcode}({operands}), x=1 }}")
        allowed = re.search("Allowed attributes: (.*)", str(refusal.value))[1].split(", ")
        assert set(allowed) - row.attributes == {"control-predecessors"}, opcode


@pytest.mark.parametrize(
    ("instruction", "shape"),
    [
        ("exp2(a)", "f32[4,8]"),
        ("log2(a)", "f32[4,8]"),
        ("fma(a, a, a)", "f32[4,8]"),
        ("dot-general(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={1}", "f32[4,4]"),
        ("collective-reduce(a, a), to_apply=sum", "(f32[4,8], f32[4,8])"),
        ("collective-reduce(a, roots), to_apply=sum, has_dynamic_root=true", "f32[4,8]"),
        ("shuffle(a), mode=rotate, dimensions={1}, shifts={3}", "f32[4,8]"),
    ],
)
def test_shapes_of_recent_opcodes(instruction, shape):
    assert module(instruction).entry.root.shape.bare == shape
    with pytest.raises(HloError, match="it is declared"):
        verify(module(f"f32[3] {instruction}"))


def test_an_opcode_with_no_shape_rule_still_needs_its_operands():
    with pytest.raises(HloError, match="ragged-dot takes 3 operands, not 1"):
        verify(module("f32[4,8] ragged-dot(a)"))


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("exp2(a)", False),
        ("all-reduce(a), to_apply=sum", False),
        ("all-reduce(a), to_apply=sum, constrain_layout=true", True),
        ("all-gather(a), dimensions={0}, constrain_layout=true", True),
        ("rng(a, a)", True),
        ("send-done(a)", True),
        ("never-heard-of(a)", True),
        ('custom-call(a), custom_call_target="f"', False),
        ("call(a), to_apply=noisy", True),
    ],
)
def test_one_answer_on_side_effects(instruction, expected):
    root = module(f"f32[4,8] {instruction}").entry.root
    assert root.has_side_effect == Effects().of(root) == expected
