import random

import networkx as nx
import pytest

import hlotool
from hlotool.rewrite import Builder, Pattern, attributes, independent_sets
from tests.rewrite.programs import module_of

TEXT = """x = f32[8] parameter(0)
    y = f32[8] parameter(1)
    e = f32[8] exponential(x)
    a = f32[8] add(y, e)
    d = f32[8] subtract(y, e)
    m = f32[8] multiply(a, a)
    ROOT t = (f32[8], f32[8]) tuple(m, d)"""


def test_captures_and_commutative_operands():
    entry = module_of(TEXT).entry
    match = Pattern("add", Pattern("exponential", "x", name="e"), "other").match(entry["a"])
    assert [value.name for value in (match.root, match["x"], match["e"], match["other"])] == list("axey")
    assert Pattern("multiply", "v", "v").match(entry["m"])
    assert Pattern("multiply", Pattern("add", only_user=True), "_").match(entry["m"])


@pytest.mark.parametrize(
    ("pattern", "name", "why"),
    [
        (Pattern("subtract", Pattern("exponential"), "_"), "d", "%y is parameter, not exponential"),
        (Pattern("add", Pattern("exponential", Pattern("log")), "_"), "a", "%x is parameter, not log"),
        (Pattern("add", Pattern("exponential", only_user=True), "_"), "a", "something else needs %e too"),
        (Pattern("add", "v", "v"), "a", "v would be both %y and %e"),
        (Pattern("tuple", "_"), "t", "%t has 2 operands, not 1"),
        (Pattern("exponential", where=attributes.is_elided), "e", "%e fails is_elided"),
    ],
)
def test_it_says_why_not(pattern, name, why):
    match = pattern.match(module_of(TEXT).entry[name])
    assert (bool(match), match.why_not) == (False, why)


def test_find_reports_only_near_misses():
    def look(module, context):
        assert not list(
            Pattern(["add", "subtract"], Pattern("exponential", only_user=True), "_").find(module, context)
        )

    (report,) = hlotool.run_passes(module_of(TEXT), look).passes
    assert [(r.instruction, r.text) for r in report.refusals] == [("a", "something else needs %e too")]


@pytest.mark.parametrize("groups", ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['a'=2,'b'=2] {'a'}"])
def test_groups_match_however_they_are_spelt(groups):
    text = f"""x = f32[8] parameter(0)
    ROOT r = f32[8] all-reduce(x), channel_id=1, replica_groups={groups}, use_global_device_ids=true, to_apply=sum"""
    total = module_of(text).entry.root
    assert Pattern("all-reduce", replica_groups=[[0, 2], [1, 3]], constrain_layout=False).match(total)
    assert "{{0,1},{2,3}}" in Pattern("all-reduce", replica_groups=[[0, 1], [2, 3]]).match(total).why_not


def test_misspellings_are_errors():
    with pytest.raises(hlotool.HloError, match="all_gather"):
        Pattern("all_gather")
    with pytest.raises(hlotool.HloError, match="attribute dimension,"):
        Pattern("all-gather", dimension=[0])


@pytest.mark.parametrize("seed", range(5))
def test_dependences_agree_with_networkx_through_edits(seed):
    entry, draw = module_of(TEXT).entry, random.Random(seed)
    b, values = Builder(entry), list(entry.instructions[:-1])
    for _ in range(150):
        p, q = draw.sample(values, 2)
        assert p.depends_on(q) == nx.has_path(entry.graph, q, p)
        edit = draw.randrange(5)
        if edit < 2 or nx.has_path(entry.graph, p, q) or not p.operands:
            values.append(b.op(draw.choice(["add", "multiply"]), p, q))
        elif edit == 2:
            p.set_operand(0, q)
        elif edit == 3:
            p.set_control_predecessors([q])
        else:
            p.replace_uses_with(q)
    sets = list(independent_sets(reversed(values), lambda value: value.opcode == "add"))
    assert sets
    for opcode_is_add in (True, False):
        own = [members for members in sets if (members[0].opcode == "add") == opcode_is_add]
        together = {member: members[0] for members in own for member in members}
        assert nx.is_directed_acyclic_graph(nx.relabel_nodes(entry.graph, together))


@pytest.mark.parametrize(
    ("text", "wanted", "other"),
    [
        ("f32[10] pad(x, z), padding=1_1", {"padding": [(1, 1, 0)]}, {"padding": [(2, 0, 0)]}),
        ("f32[4] slice(x), slice={[0:4:1]}", {"slice": [(0, 4, 1)]}, {"slice": [(0, 8, 2)]}),
        ("f32[] reduce(x, z), dimensions={0}, to_apply=sum", {"to_apply": "%sum"}, {"to_apply": "%max"}),
        (
            "f32[8] collective-permute(x), channel_id=1, source_target_pairs={{0,1},{2,3}}",
            {"source_target_pairs": [(2, 3), (0, 1)]},
            {"source_target_pairs": [(3, 2), (0, 1)]},
        ),
    ],
)
def test_attributes_match_however_they_are_spelt(text, wanted, other):
    op = module_of(f"x = f32[8] parameter(0)\n z = f32[] constant(0)\n ROOT op = {text}").entry.root
    assert Pattern(op.opcode, **wanted).match(op)
    assert not Pattern(op.opcode, **other).match(op)


def test_a_pattern_made_of_other_things_is_refused():
    x = module_of(TEXT).entry["x"]
    with pytest.raises(hlotool.HloError, match="patterns or names"):
        Pattern("negate", x)
