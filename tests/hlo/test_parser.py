import copy
import pickle
import re

import pytest
from jaxlib import _hlo

from hlotool.hlo import HloError, parse, verify

ADDER = "add {\n  x = f32[] parameter(0)\n  y = f32[] parameter(1)\n  ROOT s = f32[] add(x, y)\n}\n"


def entry(*lines, header="HloModule m"):
    return f"{header}\n\n{ADDER}\nENTRY e {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def as_xla_reads(text):
    return _hlo.hlo_module_from_text(text).to_string()


GRAMMAR = {
    "names like opcodes": [
        "add = f32[] parameter(0)",
        "a..b-c = f32[] add(add, %add)",
        "ROOTS = f32[] negate(a..b-c)",
    ],
    "shapes before operands": [
        "a = f32[2]{0} parameter(0)",
        "ROOT b = f32[2]{0} add(f32[2]{0} %a, f32[2] a)",
    ],
    "tiled shapes before operands": [
        "%a = f32[2]{0:T(128)} parameter(0)",
        "%t = (f32[2]{0:T(128)}, f32[2]{0:T(128)}) tuple(f32[2]{0:T(128)} %a, f32[2]{0:T(128)} %a)",
        'ROOT %g = f32[2]{0:T(128)} get-tuple-element((f32[2]{0:T(128)}, f32[2]{0:T(128)}) %t), index=1, metadata={op_name="f(%a)"}',
    ],
    "shapes left out": [
        "a = f32[2,3] parameter(0)",
        "t = transpose(a), dimensions={1,0}",
        "ROOT n = negate(t)",
    ],
    "nested instructions": ["ROOT r = add(f32[4] parameter(0), negate(f32[4] parameter(1)))"],
    "inline computation": [
        "a = f32[4] parameter(0)",
        "ROOT f = f32[4] fusion(a), kind=kLoop, calls={\n    p = f32[4] parameter(0)\n    ROOT n = f32[4] negate(p)\n  }",
    ],
    "inline computation on one line": [
        "a = f32[4] parameter(0)",
        "ROOT f = f32[4] fusion(a), kind=kLoop, calls={ p = f32[4] parameter(0) ROOT n = f32[4] negate(p) }",
    ],
    "attribute over several lines": [
        'a = f32[4] custom-call(), custom_call_target="k", frontend_attributes={kernel_metadata={\n"k":"v"\n}}',
        "ROOT b = f32[4] negate(a)",
    ],
    "attributes on the next line": [
        "a = f32[4] parameter(0)",
        "ROOT b = f32[4,2] broadcast(a),\n    dimensions={0}",
    ],
    "comments": [
        "a = f32[4] /* one */ parameter(0) // two",
        "// three",
        "ROOT b = f32[4] add(a, /*index=1*/a)",
    ],
    "mesh groups": [
        "a = f32[4] parameter(0)",
        "ROOT r = f32[4] all-reduce(a), replica_groups=mesh['a'=2,'b'=2], device_ids=(3,2,1,0) {'a'}, to_apply=add",
    ],
    "escaped config": [
        'ROOT a = f32[] custom-call(), custom_call_target="a\\"b", backend_config="\\001\\377{"'
    ],
    "dynamic dimensions": ["ROOT a = (f32[<=16,2], s32[?]) parameter(0)"],
    "layouts": ["ROOT a = (bf16[8,128]{1,0:T(8,128)(2,1)S(1)}, u32[]{:S(2)}, s4[8]{0:E(4)}) parameter(0)"],
    "literals": ["n = f32[2] constant({nan(0x7f), -inf})", "ROOT c = c64[1] constant({(1, 2)})"],
    "control edges": [
        "a = f32[] parameter(0)",
        "b = f32[] negate(a)",
        'ROOT c = f32[] abs(a), control-predecessors={%b}, metadata={op_name="x"}',
    ],
    "root in the middle": ["ROOT a = f32[] parameter(0)", "b = f32[] negate(a)"],
    "empty tuple": ["ROOT t = () tuple()"],
}


@pytest.mark.parametrize("lines", GRAMMAR.values(), ids=GRAMMAR)
def test_xla_reads_our_printout_as_the_same_module(lines):
    text = entry(*lines)
    module = parse(text)
    verify(module)
    assert as_xla_reads(str(module)) == as_xla_reads(text)


def test_real_dumps_print_back_as_the_same_module(faults):
    paths = [p for p in sorted(faults.glob("*.hlo")) if p.stem not in ("reshape_typo", "elided_constant")]
    assert len(paths) > 15
    for path in paths:
        text = path.read_text()
        assert as_xla_reads(str(parse(text))) == as_xla_reads(text), path.name


def test_unknown_opcodes_and_attributes_are_kept():
    line = "%b = f32[4] frobnicate(%a), knob={1,{2}}, mode=fast"
    module = parse(entry("a = f32[4] parameter(0)", f"ROOT {line}"))
    assert line in str(module)
    assert module.entry.root.attrs == {"knob": "{1,{2}}", "mode": "fast"}


def test_an_attribute_is_not_found_inside_another():
    root = parse(entry('ROOT a = f32[] parameter(0), metadata={op_name="x, index=7"}')).entry.root
    assert root.attr("index") is None


def test_an_elided_constant_is_printed_back(faults):
    assert "constant({...})" in str(parse((faults / "elided_constant.hlo").read_text()))


def test_compact_tuple_reads():
    module = parse(entry("t = (f32[2], (s32[3], pred[])) parameter(0)", "ROOT n = s32[3] negate(%t#1#0)"))
    verify(module)
    assert [i.opcode for i in module.entry].count("get-tuple-element") == 2


def test_a_loose_instruction_gets_parameters(forms):
    module = parse((forms / "one_instruction.txt").read_text())
    assert [(i.opcode, i.shape.bare) for i in module.entry] == [
        ("parameter", "f32[8,256]"),
        ("tanh", "f32[8,256]"),
    ]


def test_computations_are_printed_before_their_callers():
    late = "ENTRY e {\n a = f32[] parameter(0)\n ROOT c = f32[] call(a, a), to_apply=add\n}\n" + ADDER
    assert "to_apply=%add" in as_xla_reads(str(parse(late)))


BAD = {
    "undefined operand": (["ROOT b = f32[] negate(a)"], 10, 25, "a is not defined"),
    "cycle": (["a = f32[] negate(b)", "ROOT b = f32[] negate(a)"], 10, 3, "cycle a -> b -> a"),
    "own operand": (["ROOT a = f32[] negate(a)"], 10, 3, "cycle"),
    "name twice": (["a = f32[] parameter(0)", "a = f32[] negate(a)"], 11, 3, "already defined on line 10"),
    "two roots": (["ROOT a = f32[] parameter(0)", "ROOT b = f32[] negate(a)"], 11, 3, "second ROOT"),
    "unknown type": (["a = g32[] parameter(0)"], 10, 7, "expected a shape"),
    "negative size": (["a = f32[-1] parameter(0)"], 10, 7, "not the size of a dimension"),
    "huge": (["a = f32[4294967296,4294967296] parameter(0)"], 10, 7, "more elements"),
    "layout": (["a = f32[2,2]{0,0} parameter(0)"], 10, 7, "each of its 2 dimensions once"),
    "parameter": (["a = f32[] parameter(-1)"], 10, 23, "needs its number"),
    "operand shape": (
        ["a = f32[2] parameter(0)", "b = f32[2] negate(f32[3] a)"],
        11,
        21,
        "written here as f32[3]",
    ),
    "named operand shape": (
        ["a = f32[2] parameter(0)", "c = f32[3] parameter(1)", "b = f32[2] negate(f32[3] %a)"],
        12,
        21,
        "written here as f32[3]",
    ),
    "open string": (['a = f32[] parameter(0), metadata={op_name="x}'], 10, 45, "string"),
    "deep tuples": ([f"a = {'(' * 99}f32[]{')' * 99} parameter(0)"], 10, 71, "nest more than 64"),
    "deep nesting": ([f"a = {'negate(' * 9999}f32[] parameter(0){')' * 9999}"], 10, 455, "nest more than 64"),
}


@pytest.mark.parametrize(("lines", "line", "column", "cause"), BAD.values(), ids=BAD)
def test_bad_text_is_refused_with_its_place(lines, line, column, cause):
    with pytest.raises(HloError, match=re.escape(cause)) as caught:
        parse(entry(*lines), "in.hlo")
    error = caught.value
    assert (error.source, error.line, error.column) == ("in.hlo", line, column)
    assert error.hint


def test_a_wrong_reshape_is_refused_at_its_line(faults):
    with pytest.raises(HloError, match=r"line 5.*60 elements can't become 64"):
        parse((faults / "reshape_typo.hlo").read_text())


def test_every_cut_of_a_dump_is_refused(forms):
    text = (forms / "plain.hlo").read_text().rstrip()
    for length in range(0, len(text), 7):
        with pytest.raises(HloError):
            parse(text[:length])


def test_a_long_chain_needs_no_recursion():
    count = 200_000
    lines = ["v0 = f32[] parameter(0)", *(f"v{i} = f32[] negate(v{i - 1})" for i in range(1, count))]
    module = parse(entry(*lines))
    verify(module)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert len(clone.entry.instructions) == count
        assert clone.entry.root.name == f"v{count - 1}"


def test_a_second_instruction_on_a_line_is_not_taken_for_attributes():
    line = "c = pred[] compare(a, a), direction=GE ROOT t = pred[] not(c)"
    assert parse(f"ENTRY e {{\n  a = s32[] parameter(0)\n  {line}\n}}").entry.root.name == "t"
