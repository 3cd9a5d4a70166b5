import pytest

from hlotool.costmodel.memory import peak_memory
from hlotool.hlo import parse

UNIT = 1024 * 1024 * 4  # the bytes of an A
TYPES = {
    "A": "f32[1024,1024]{1,0:T(8,128)}",
    "ROW": "f32[8,1024]{1,0:T(8,128)}",
    "HOST": "f32[1024,1024]{1,0:T(8,128)S(5)}",
    "VMEM": "f32[1024,1024]{1,0:T(8,128)S(1)}",
}
DONATED = ", input_output_alias={ {}: (0, {}, may-alias) }"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def build(entry, others="", header=""):
    text = (
        f"HloModule m, is_scheduled=true{header}\n{others}\nENTRY main {{\n x = <A> parameter(0)\n{entry}\n}}"
    )
    for name, shape in TYPES.items():
        text = text.replace(f"<{name}>", shape)
    return parse(text.replace("DOT", DOT).replace("; ", "\n"))


def units(*text, **options):
    """The peak in whole arrays. Scalars and rows round away."""
    memory = peak_memory(build(*text, **options))
    assert sum(buffer.bytes for buffer in memory.buffers) == memory.peak_bytes
    assert max(map(max, memory.profile.values())) == memory.peak_bytes
    return round(memory.peak_bytes / UNIT)


SUM = 'ROOT sum = f32[] custom-call({}), custom_call_target="read"'
FIRST = "a = <A> dot(x, x), DOT; "


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = <A> dot(a, a), DOT; c = <A> dot(b, b), DOT; " + SUM.format("c"), 3),
        ("b = <A> dot(a, a), DOT; c = <A> dot(b, b), DOT; " + SUM.format("c, a"), 4),
        ("b = <A> negate(a); " + SUM.format("b"), 2),
        ("b = <A> negate(a); " + SUM.format("a, b"), 3),
        ("b = <A> negate(x); " + SUM.format("a, b"), 3),
        (
            "t = (<A>, <A>) tuple(a, a); g = <A> get-tuple-element(t), index=1; b = <A> bitcast(g); "
            + SUM.format("b, a"),
            2,
        ),
        ("b = <HOST> copy(a); c = <VMEM> copy(a); " + SUM.format("a, b, c"), 2),
        ('b = <A> custom-call(a), custom_call_target="k"; ' + SUM.format("b"), 3),
        (
            'b = <A> custom-call(a), custom_call_target="k", output_to_operand_aliasing={{}: (0, {})}; '
            + SUM.format("b"),
            2,
        ),
        ("c = <A> constant({...}); b = <A> negate(c); " + SUM.format("b"), 3),
    ],
    ids=[
        "chain",
        "kept",
        "in place",
        "still read",
        "argument",
        "views",
        "elsewhere",
        "opaque",
        "aliased",
        "constant",
    ],
)
def test_liveness(body, expected):
    assert units(FIRST + body) == expected


def test_a_tuple_keeps_only_the_elements_that_are_read():
    body = (
        "b = <A> dot(x, x), DOT; t = (<A>, <A>) tuple(a, b); c = <A> dot(x, x), DOT; d = <A> dot(c, c), DOT; "
    )
    assert units(FIRST + body + "g = <A> get-tuple-element(t), index=0; " + SUM.format("g, d")) == 4


@pytest.mark.parametrize(("header", "expected"), [("", 2), (DONATED, 1), (", buffer_donor={ (0, {}) }", 1)])
def test_donation(header, expected):
    assert units("ROOT y = <A> negate(x)", header=header) == expected


def test_an_output_cannot_replace_an_argument_that_is_still_read():
    assert (
        units(
            'ROOT y = <A> dot(x, x), DOT; z = f32[] custom-call(x), custom_call_target="read"', header=DONATED
        )
        == 2
    )


UPDATE = """update {
  p = <A> parameter(0); row = <ROW> parameter(1); i = s32[] constant(0)
  ROOT u = <A> dynamic-update-slice(p, row, i, i)
}
turn {
  q = <A> parameter(0); other = <ROW> parameter(1)
  ROOT r = <A> reverse(q), dimensions={0}
}"""


@pytest.mark.parametrize(
    ("callee", "read", "expected"), [("update", "b", 2), ("update", "a, b", 3), ("turn", "b", 3)]
)
def test_fusions_update_in_place(callee, read, expected):
    body = f"r = <ROW> iota(), iota_dimension=0; b = <A> fusion(a, r), kind=kLoop, calls={callee}; "
    assert units(FIRST + body + SUM.format(read), UPDATE) == expected


@pytest.mark.parametrize(("lists", "expected"), [("", 3), ('{"indices":["0","1"]}', 2)])
def test_the_compilers_recorded_sharing_is_followed(lists, expected):
    body = f'b = <A> negate(a), backend_config={{"aliasing_operands":{{"lists":[{lists}]}}}}; '
    assert units(FIRST + body + SUM.format("b")) == expected


@pytest.mark.parametrize(
    ("start", "done"),
    [
        ("(<A>, <A>, u32[]) copy-start(a)", "copy-done"),
        ("(<A>, <A>) all-gather-start(a), dimensions={0}", "all-gather-done"),
        ("<A> all-reduce-start(a), to_apply=turn", "all-reduce-done"),
        ("((<A>), <A>, u32[]) async-start(a), calls=turn", "async-done"),
    ],
)
def test_both_ends_of_a_transfer_are_held_until_it_is_done(start, done):
    body = f"s = {start}; b = <A> dot(x, x), DOT; d = <A> {done}(s); "
    assert units(FIRST + body + SUM.format("d"), UPDATE) == 4


def loop(step, trips=10):
    return f"""test {{
      s = (s32[], <A>) parameter(0); i = s32[] get-tuple-element(s), index=0; n = s32[] constant({trips})
      ROOT go = pred[] compare(i, n), direction=LT
    }}
    step {{
      s = (s32[], <A>) parameter(0); i = s32[] get-tuple-element(s), index=0
      v = <A> get-tuple-element(s), index=1
      one = s32[] constant(1); j = s32[] add(i, one); {step}
      ROOT next = (s32[], <A>) tuple(j, w)
    }}"""


def run_loop(first):
    return (
        f"z = s32[] constant(0); t = (s32[], <A>) tuple(z, {first}); "
        "l = (s32[], <A>) while(t), condition=test, body=step; " + SUM.format("l")
    )


TWO_DOTS = "u = <A> dot(v, v), DOT; w = <A> dot(u, u), DOT"


@pytest.mark.parametrize("trips", [1, 10**9])
def test_a_loop_holds_its_state_once(trips):
    assert units(FIRST + run_loop("a"), loop(TWO_DOTS, trips)) == 3


def test_a_loop_copies_an_argument_only_to_change_it():
    assert units(run_loop("x"), loop("w = <A> negate(v)")) == 2
    assert units(run_loop("x"), loop("w = <A> bitcast(v)")) == 1


def test_the_profile_reaches_into_loops():
    module = build(FIRST + run_loop("a"), loop(TWO_DOTS))
    memory, step = peak_memory(module), module.computation("step")
    in_use = {
        i.name: round(size / UNIT) for i, size in zip(step.instructions, memory.profile[step], strict=True)
    }
    assert (in_use["v"], in_use["u"], in_use["w"], in_use["next"]) == (2, 3, 3, 2)
    assert memory.peak_instruction.computation is step
    assert len(memory.profile[module.entry]) == len(module.entry.instructions)


CALLEES = """three {
  p = <A> parameter(0); b = <A> dot(p, p), DOT; c = <A> dot(b, b), DOT; ROOT d = <A> dot(c, c), DOT
}
wide {
  p = <A> parameter(0); b = <A> dot(p, p), DOT; c = <A> dot(p, b), DOT; ROOT d = <A> dot(b, c), DOT
}
same {
  ROOT p = <A> parameter(0)
}"""


@pytest.mark.parametrize(
    ("call", "read", "expected"),
    [
        ("call(a), to_apply=three", "r", 3),
        ("call(a), to_apply=three", "r, a", 4),
        ("call(a), to_apply=same", "r, a", 2),
        ("conditional(z, a, a), branch_computations={same, three}", "r", 3),
        ("conditional(z, a, a), branch_computations={three, wide}", "r", 4),
    ],
)
def test_a_call_needs_what_its_inlined_body_would(call, read, expected):
    assert units(FIRST + f"z = s32[] constant(0); r = <A> {call}; " + SUM.format(read), CALLEES) == expected


def test_a_long_chain_needs_no_recursion():
    chain = "; ".join(f"n{n + 1} = <A> negate(n{n})" for n in range(5000))
    assert units(f"n0 = <A> negate(x); {chain}; " + SUM.format("n5000")) == 2


def test_padding(faults):
    memory = peak_memory(parse((faults / "padding_blowup.hlo").read_text()))
    assert [(b.instruction.name, b.bytes, b.unpadded_bytes, b.kind) for b in memory.buffers] == [
        ("rows", 536_870_912, 12_582_912, "output"),
        ("points", 16_777_216, 12_582_912, "argument"),
        ("h", 1_048_576, 262_144, "argument"),
    ]


def test_the_buffer_behind_an_out_of_memory_error_is_named(faults):
    memory = peak_memory(parse((faults / "hbm_oom.pre.hlo").read_text()))
    largest = memory.buffers[0]
    assert (largest.shape.bare, largest.bytes, largest.kind) == (
        "bf16[131072,131072]",
        32 * 2**30,
        "temporary",
    )
    assert memory.peak_bytes < 32.2 * 2**30


def test_an_untiled_shape_is_padded_as_a_tpu_would():
    memory = peak_memory(parse("HloModule m\nENTRY e {\n ROOT p = f32[1000,1000]{1,0} parameter(0)\n}"))
    assert (memory.peak_bytes, memory.buffers[0].unpadded_bytes) == (1000 * 1024 * 4, 4_000_000)


@pytest.mark.parametrize(
    ("work", "arrays"),
    [("negate(w)", 3), ("dot(w, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}", 4)],
)
def test_a_matmuls_fusion_is_not_written_over_its_operand(work, arrays):
    """The argument, the output, and `a`, whose place `b` takes if it may."""
    x = "f32[1024,1024]"
    module = parse(f"""HloModule m
    f {{
      p = {x} parameter(0)
      w = {x} parameter(1)
      y = {x} {work}
      ROOT sum = {x} add(p, y)
    }}
    ENTRY e {{
      x = {x} parameter(0)
      a = {x} reverse(x), dimensions={{0}}
      b = {x} fusion(a, x), kind=kOutput, calls=f
      ROOT c = {x} reverse(b), dimensions={{0}}
    }}""")
    assert peak_memory(module).peak_bytes == arrays * 4 * 2**20
