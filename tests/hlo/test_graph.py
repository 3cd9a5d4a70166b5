import networkx as nx
import pytest

from hlotool.hlo import Builder, HloError, Shape, parse, verify

TEXT = """HloModule m
ENTRY e {
  a = f32[4,8] parameter(0)
  b = f32[4,8] negate(a), metadata={op_name="neg"}
  c = f32[4,8] abs(a), control-predecessors={b}
  ROOT d = f32[4,8] add(b, b)
}"""


@pytest.fixture
def main():
    return parse(TEXT).entry


def names(instructions):
    return [instruction.name for instruction in instructions]


def test_edges_carry_operand_positions(main):
    graph = main.graph
    assert graph.edges[main["b"], main["d"]] == {"positions": (0, 1), "control": False}
    assert graph.edges[main["b"], main["c"]] == {"positions": (), "control": True}
    assert set(names(nx.descendants(graph, main["b"]))) == {"c", "d"}


def test_the_graph_is_frozen_and_dropped_on_an_edit(main):
    before = main.graph
    assert main.graph is before
    with pytest.raises(nx.NetworkXError):
        before.remove_node(main["a"])
    main["d"].set_operand(1, main["c"])
    assert main.graph.has_edge(main["c"], main["d"])
    assert not before.has_edge(main["c"], main["d"])


def test_replacing_moves_uses_and_control_edges(main):
    old = main["b"]
    new = Builder(main, like=old).op("sine", main["a"])
    main.replace(old, new)
    assert names(main) == ["a", "sine", "c", "d"]
    assert main.root.operands == (new, new)
    assert main["c"].control_predecessors == (new,)
    assert names(main["a"].users) == ["c", "sine"]
    assert new.attr("metadata") == '{op_name="neg"}'
    verify(main.module)


def test_a_value_can_be_wrapped(main):
    wrapper = Builder(main).op("tanh", main.root)
    main.replace(main.root, wrapper)
    assert main.root is wrapper
    assert names(wrapper.operands) == ["d"]


def test_a_used_instruction_stays(main):
    with pytest.raises(HloError, match="still used"):
        main.remove(main["b"])


def test_a_stranger_is_not_an_operand(main):
    with pytest.raises(HloError, match="not in the computation"):
        main["d"].set_operand(0, parse(TEXT).entry["a"])


def test_an_edit_that_makes_a_cycle_is_reported(main):
    main["b"].set_operand(0, main["d"])
    with pytest.raises(HloError, match="cycle"):
        verify(main.module)


def test_a_copy_is_independent(main):
    main["b"].attrs["note"] = "1"
    before = str(main.module)
    clone = main.module.copy()
    assert str(clone) == before
    clone.entry["b"].attrs["note"] = "2"
    clone.entry.root = clone.entry["c"]
    assert str(main.module) == before


def test_the_builder_infers_shapes(main):
    b, a = Builder(main), main["a"]
    assert b.op("dot", a, a, lhs_contracting_dims=[0], rhs_contracting_dims=[0]).shape.bare == "f32[8,8]"
    assert b.op("concatenate", a, a, dimensions=[1]).shape.bare == "f32[4,16]"
    assert b.slice(a, 1, 2, 5).shape.bare == "f32[4,3]"
    assert b.dynamic_slice(a, 0, b.constant(1, "s32"), 2).shape.bare == "f32[2,8]"
    assert b.op("pad", a, b.constant(0, "f32"), padding="1_1_1x0_-2").shape.bare == "f32[9,6]"
    assert b.op("compare", a, a, direction="LT").shape.bare == "pred[4,8]"


def test_a_refused_instruction_leaves_no_trace(main):
    before = str(main.module)
    with pytest.raises(HloError, match="32 elements can't become 30"):
        Builder(main).reshape(main["a"], [30])
    assert str(main.module) == before
    assert names(main["a"].users) == ["b", "c"]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("f32[1048576,3]{1,0:T(8,128)}", 1048576 * 128 * 4),
        ("f32[1048576,3]{0,1:T(4,128)}", 1048576 * 4 * 4),
        ("bf16[64,2,1024]{2,1,0:T(8,128)(2,1)}", 64 * 8 * 1024 * 2),
        ("f32[100]{0:T(1024)}", 4096),
        ("s32[]{:T(128)}", 512),
        ("f32[3,5,130]{2,1,0:T(*,8,128)}", 16 * 256 * 4),
        ("s4[8,128]{1,0:T(8,128)E(4)}", 512),
        ("(pred[3], token[], c64[2])", 19),
    ],
)
def test_sizes_include_tile_padding(text, size):
    assert Shape.parse(text).size_bytes == size


def test_control_successors_follow_edits(main):
    assert names(main.control_successors(main["b"])) == ["c"]
    assert main.control_successors(main["a"]) == []  # operands are not control edges
    main["d"].set_control_predecessors([main["b"]])
    main["c"].set_control_predecessors([])
    assert names(main.control_successors(main["b"])) == ["d"]


def test_a_copy_with_another_entry_holds_only_what_that_calls():
    module = parse("""HloModule m, num_partitions=2, entry_computation_layout={(f32[])->f32[]},
      input_output_alias={ {}: (0, {}, may-alias) }
    leaf { p = f32[] parameter(0)  ROOT n = f32[] negate(p) }
    middle { q = f32[] parameter(0)  ROOT c = f32[] call(q), to_apply=leaf }
    ENTRY e { r = f32[] parameter(0)  ROOT d = f32[] call(r), to_apply=middle }""")
    part = module.copy(entry=module.computation("middle"))
    verify(part)
    assert (names(part.computations), part.entry.name) == (["leaf", "middle"], "middle")
    assert part.attrs == {"num_partitions": "2"}
    assert part.entry.root.callees == (part.computation("leaf"),) != (module.computation("leaf"),)
    assert str(module.copy(entry=module.entry)) == str(module)
