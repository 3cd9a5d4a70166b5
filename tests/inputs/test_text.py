"""HLO wrapped in other text. Each form must give the module that the bare text gives."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hlotool
from hlotool.inputs import text as text_module

SMALL = """HloModule small, is_scheduled=true

square {
  x = f32[4] parameter(0)
  ROOT y = f32[4] multiply(x, x), metadata={op_name="it's \\"quoted\\""}
}

ENTRY main {
  a = f32[4] parameter(0)
  ROOT b = f32[4] fusion(a), kind=kLoop, calls=square
}
"""
TINY = "HloModule tiny\nENTRY main {\n  ROOT a = f32[] parameter(0)\n}\n"


def led_by(prefix, text=SMALL):
    return "".join(
        f"{prefix.format(n=n)}{line}".rstrip() + "\n" for n, line in enumerate(text.splitlines(), 5)
    )


GLOG = "I0102 03:04:{n:02}.678901 {n:7} pass.cc:17] "
WRAPPERS = {
    "glog": lambda text: led_by(GLOG, text),
    "glog, first line only": lambda text: f"I0102 03:04:05.6 42 pass.cc:17] After fusion: {text}W0102 done\n",
    "glog with words": lambda text: led_by(GLOG, text).replace("HloModule", "Module: HloModule"),
    "glog from two threads": lambda text: led_by(GLOG, text).replace(
        "{\n", "{\nW0102 03:04:05.6 7 other.cc:3] loss = f32[] nan\n", 1
    ),
    "ray worker": lambda text: led_by("\x1b[36m(Worker pid=123)\x1b[0m ", text),
    "hash comment": lambda text: "print(text)\n" + led_by("# ", text),
    "slash comment": lambda text: led_by("// ", text),
    "quotation": lambda text: "You wrote:\n" + led_by("> ", text) + "\nThanks\n",
    "line numbers": lambda text: led_by("{n:6}\t", text),
    "fence": lambda text: f"The HloModule is:\n```hlo\n{text}```\nand\n```\nx = f32[] add(a, b)\n}}\n```\n",
    "template literal": lambda text: f"export const hlo = `{text}`;\n",
    "triple quotes": lambda text: f'hlo = """\n{text.rstrip()}"""\nrun(hlo)\n',
    "raw C++ string": lambda text: f'const char* hlo = R"(\n{text})";\n',
    "prompt": lambda text: f">>> print(compiled.as_text())\n{text}\n>>> loss = 3\n",
    "later output": lambda text: f'{text}\nstep 1 (of 2)\n{{\n  "loss": 3\n}}\n',
    "lit": lambda text: f"# RUN: hlo-opt %s\n// CHECK: HloModule other, x\n{text}# CHECK: done\n",
    "json": json.dumps,
    "json twice": lambda text: json.dumps(json.dumps(text)),
    "json field": lambda text: json.dumps({"id": 1, "hlo": text, "next": "x"}),
    "json of crlf": lambda text: json.dumps(text.replace("\n", "\r\n")),
    "repr in a notebook": lambda text: f"Out[3]: {text!r}\n",
    "repr of bytes": lambda text: repr(text.encode()),
    "no-break spaces": lambda text: text.replace("  ", "\xa0 "),
    "no-break spaces in json": lambda text: json.dumps(text.replace(" ", "\xa0", 9), ensure_ascii=False),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "zero padding": lambda text: text + "\0" * 500,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_changes_nothing(wrapper):
    assert str(hlotool.parse(WRAPPERS[wrapper](SMALL))) == str(hlotool.hlo.parse(SMALL))


@pytest.mark.parametrize("wrapper", ["glog", "hash comment", "fence", "prompt", "json", "line numbers"])
def test_a_wrapper_around_a_module_without_header(wrapper):
    body = SMALL.partition("\n\n")[2]
    assert str(hlotool.parse(WRAPPERS[wrapper](body))) == str(hlotool.hlo.parse(body))


@pytest.mark.parametrize(
    "name",
    [
        *("bom.hlo", "crlf.hlo", "plain.hlo.gz", "glog_prefixed.txt", "tf_log_prefixed.txt"),
        *("json_string.txt", "python_repr.txt", "markdown.md", "two_modules.hlo"),
    ],
)
def test_samples_of_the_compiled_module(forms, name):
    assert str(hlotool.load(forms / name)) == str(hlotool.hlo.parse((forms / "plain.hlo").read_text()))


@pytest.mark.parametrize(
    ("name", "opcodes"),
    [
        ("torch_xla_style.txt", ["parameter", "parameter", "dot", "tanh"]),
        ("headerless.hlo", ["parameter", "parameter", "dot", "tanh"]),
        ("one_instruction.txt", ["parameter", "tanh"]),
    ],
)
def test_other_samples(forms, name, opcodes):
    assert [each.opcode for each in hlotool.load(forms / name).entry.instructions] == opcodes


@pytest.mark.parametrize("wrapper", ["glog", "hash comment", "fence", "template literal", "lit", "quotation"])
def test_errors_point_into_the_users_text(wrapper):
    text = WRAPPERS[wrapper](SMALL.replace("fusion(a)", "fusion(a, @)"))
    bare = SMALL.replace("fusion(a)", "fusion(a, @)")
    places = []
    for each in (text, bare):
        with pytest.raises(hlotool.HloError) as caught:
            hlotool.parse(each)
        places.append(each.split("\n")[caught.value.line - 1][caught.value.column - 1 :])
    assert places[0] == places[1]
    assert "@" in places[0]


@pytest.mark.parametrize("wrapper", ["glog", "fence", "json"])
@pytest.mark.parametrize("stump", ["ENTRY ma", "ENTRY main {\n", "parameter(0)\n  ROOT b = f32[4] fus"])
def test_a_module_cut_short_is_not_taken_for_a_whole_one(wrapper, stump):
    text = SMALL.replace(", is_scheduled=true", "")
    with pytest.raises(hlotool.HloError):
        hlotool.parse(WRAPPERS[wrapper](text[: text.index(stump) + len(stump)]))


def test_a_damaged_header_is_not_skipped():
    with pytest.raises(hlotool.HloError, match="line 1, column 1: this looks like the module's header"):
        hlotool.parse(SMALL[3:])


def test_a_module_quoted_in_the_header_is_not_another_module():
    table = 'origin_recovery_table={\n  {"a"} : {"b"},\n  "\n' + SMALL.replace('"', "") + '  "\n}'
    module = hlotool.parse(TINY.replace("tiny", f"tiny, {table}"))
    assert (module.name, module.notes) == ("tiny", [])


@pytest.mark.parametrize(
    "text",
    [TINY + SMALL, f"{TINY}// -----\n{SMALL}", json.dumps([TINY, SMALL]), led_by(GLOG, TINY + SMALL)],
)
def test_choosing_among_several(text):
    largest = hlotool.parse(text)
    assert largest.name == "small"
    assert "largest of 2 modules: 2 (small), 1 (tiny)" in largest.notes[0]
    assert [hlotool.parse(text, module=choice).name for choice in (1, "2", "tiny", "sma")] == [
        "tiny",
        "small",
    ] * 2
    with pytest.raises(hlotool.HloError, match=r"no module '3'(?s:.*)2 \(small\), 1 \(tiny\)"):
        hlotool.parse(text, module=3)


def test_too_many_modules(monkeypatch):
    monkeypatch.setattr(text_module, "MAX_MODULES", 3)
    with pytest.raises(hlotool.HloError, match="limit of 3 modules"):
        hlotool.parse(TINY * 4)


REPORT = """Largest program allocations in hbm:
  1. Size: 4.00G
     XLA label: %big = f32[8,4]{1,0} transpose(f32[4,8]{1,0} %a), dimensions={1,0}, metadata={op_name="j, ...
  2. Size: 1.00G
     XLA label: %less = f32[8]{0} add(f32[8]{0} %a, f32[8...
"""


def test_an_instruction_from_an_out_of_memory_report():
    root = hlotool.parse(REPORT).entry.root
    assert (root.name, root.line) == ("big", 3)
    assert str(root).endswith("dimensions={1,0}")
    with pytest.raises(hlotool.HloError, match=r"line 5.*cuts less short"):
        hlotool.parse(REPORT, module="less")


@pytest.mark.parametrize("line", [0, 1])
def test_the_machine_comment(line):
    lines = SMALL.split("\n")
    lines.insert(line, "// hlotool: chip=v6e topology=2x2 mesh=2,2 vmem_limit=65536KiB later=1")
    hints = {"chip": "v6e", "topology": "2x2", "mesh": "2,2", "vmem_limit": "65536KiB"}
    assert hlotool.parse("\n".join(lines)).hints == hints
    assert hlotool.parse(TINY + "\n".join(lines), module="tiny").hints == {}


def test_plain_text_is_not_copied():
    assert text_module.modules_in_text(SMALL, None)[0].read().text is SMALL


def test_text_and_folders_import_neither_jax_nor_jaxlib(forms):
    script = (
        "import sys, hlotool; [hlotool.load(path) for path in sys.argv[1:]];"
        "sys.exit('jax' in sys.modules or 'jaxlib' in sys.modules)"
    )
    paths = [forms / "plain.hlo.gz", forms / "dump_tpu"]
    subprocess.run([sys.executable, "-c", script, *paths], check=True, cwd=forms.parents[2])


@settings(max_examples=300)
@given(st.sampled_from(sorted(WRAPPERS)), st.data())
def test_damage_gives_a_module_or_our_error(wrapper, data):
    text = WRAPPERS[wrapper](SMALL)
    start = data.draw(st.integers(0, len(text)))
    end = data.draw(st.integers(start, len(text)))
    patch = data.draw(st.text("\\\"'`{}#/\n=HloModule ", max_size=4))
    try:
        assert hlotool.parse(text[:start] + patch + text[end:]).entry.instructions
    except hlotool.HloError as error:
        assert error.hint
