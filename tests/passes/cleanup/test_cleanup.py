import pytest

import hlotool
from hlotool.hlo.sources import op_name, source_location
from tests.fixtures.texts import MATMUL, module_of, opcodes_in, rewritten

SUM = "channel_id={}, replica_groups={{{{0,1}}}}, use_global_device_ids=true, to_apply=sum"


def test_dead_code_goes_but_effects_and_control_edges_stay(hlo_golden):
    module = module_of("""
        x = f32[8] parameter(0)
        unread = f32[8] parameter(1)
        dead = f32[8] tanh(x)
        deader = f32[8] negate(dead)
        logged = f32[8] custom-call(x), custom_call_target="log", custom_call_has_side_effect=true
        strange = f32[8] from-the-future(x)
        first = f32[8] abs(x)
        ROOT r = f32[8] sine(x), control-predecessors={first}""")
    result, _ = rewritten(module, "dce")
    assert [i.name for i in result.entry.instructions] == ["x", "unread", "logged", "strange", "first", "r"]
    hlo_golden(result)


def test_repeats_merge_whatever_their_metadata_and_channel(assert_same_results, hlo_golden):
    module = module_of(
        f"""x = f32[8] parameter(0)
        a = f32[8] tanh(x), metadata={{op_name="a"}}
        b = f32[8] tanh(x), metadata={{op_name="b"}}
        c = f32[8] all-reduce(a), {SUM.format(1)}
        d = f32[8] all-reduce(b), {SUM.format(2)}
        e = f32[8] all-reduce(b), {SUM.format(3).replace("sum", "largest")}
        ROOT r = (f32[8], f32[8], f32[8]) tuple(c, d, e)""",
        devices=2,
    )
    result, _ = rewritten(module, "cse")
    assert opcodes_in(result.entry) == {"tanh": 1, "all-reduce": 2, "tuple": 1}
    assert opcodes_in(rewritten(module, "cse(collectives=false)")[0].entry)["all-reduce"] == 3
    assert_same_results(module, result)
    hlo_golden(result)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("constant({...})",) * 2,
        ("rng(s, s), distribution=rng_normal",) * 2,
        ("opt-barrier(x)",) * 2,
        ('custom-call(x), custom_call_target="f", custom_call_has_side_effect=true',) * 2,
        ('custom-call(), custom_call_target="AllocateBuffer"',) * 2,
        ("tanh(x)", "tanh(x), control-predecessors={a}"),
        ("constant({0, 0})", "constant({0, -0})"),
    ],
)
def test_what_only_looks_equal_is_not_merged(a, b):
    module = module_of(f"""
        x = f32[2] parameter(0)
        s = f32[] parameter(1)
        a = f32[2] {a}
        b = f32[2] {b}
        ROOT r = f32[2] subtract(a, b)""")
    assert str(rewritten(module, "cleanup")[0]) == str(module)


LAYER = f"""layer {{
    p = f32[8] parameter(0)
    t = f32[8] tanh(p)
    ROOT total = f32[8] all-reduce(t), {SUM.format(7)}
}}"""


def test_each_inlined_collective_gets_a_channel_of_its_own(assert_same_results, hlo_golden):
    calls = """
        x = f32[8] parameter(0)
        a = f32[8] call(x), to_apply=layer
        ROOT b = f32[8] call(a), to_apply=layer"""
    module = module_of(calls, LAYER, devices=2)
    result, _ = rewritten(module, "inline")
    assert opcodes_in(result.entry) == {"tanh": 2, "all-reduce": 2}
    assert len({total.attr("channel_id") for total in result.find("all-reduce")}) == 2
    assert_same_results(module, result)
    hlo_golden(result)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ('is_composite=true, frontend_attributes={composite.name="a.b"}', "composite"),
        ('frontend_attributes={inlineable="false"}', "inlineable"),
        ('frontend_attributes={_xla_compute_type="host"}', "_xla_compute_type"),
    ],
)
def test_a_call_with_a_meaning_stays(attributes, reason):
    module = module_of(
        f"x = f32[8] parameter(0)\n a = f32[8] call(x), to_apply=layer, {attributes}", LAYER, devices=2
    )
    result, reasons = rewritten(module, "inline")
    assert opcodes_in(result.entry) == {"call": 1}
    assert reason in reasons


def test_what_is_inlined_takes_its_callers_scope_and_line():
    module = module_of(
        """x = f32[8] parameter(0)
        ROOT r = f32[8] call(x), to_apply=f, metadata={op_name="jit(f)/transpose(g)" source_file="a.py" source_line=3}""",
        """f {
            p = f32[8] parameter(0)
            t = f32[8] tanh(p), metadata={op_name="tanh" source_file="b.py" source_line=7}
            ROOT n = f32[8] negate(t), metadata={op_name="neg"}
        }""",
    )
    inlined = rewritten(module, "inline")[0].find("tanh", "negate")
    assert [(op_name(i), str(source_location(i))) for i in inlined] == [
        ("jit(f)/transpose(g)/tanh", "b.py:7"),
        ("jit(f)/transpose(g)/neg", "a.py:3"),
    ]


def test_calls_that_double_at_every_level_stop_being_inlined(monkeypatch):
    monkeypatch.setattr("hlotool.passes.cleanup.inlining._MOST_REPEATED_INSTRUCTIONS", 200)
    levels = ["f0 { p0 = f32[8] parameter(0)\n ROOT r0 = f32[8] tanh(p0) }"]
    levels += [
        f"f{n} {{ p{n} = f32[8] parameter(0)\n a{n} = f32[8] call(p{n}), to_apply=f{n - 1}\n"
        f"ROOT r{n} = f32[8] call(a{n}), to_apply=f{n - 1} }}"
        for n in range(1, 40)
    ]
    module = module_of("x = f32[8] parameter(0)\n r = f32[8] call(x), to_apply=f39", "\n".join(levels))
    assert len(list(hlotool.optimize(module, "inline").instructions())) < 500


def test_simplify_leaves_only_the_work(assert_same_results, hlo_golden):
    module = module_of(f"""
        x = f32[4,6] parameter(0)
        w = f32[8,6] parameter(1)
        pair = (f32[4,6], f32[8,6]) tuple(x, w)
        first = f32[4,6] get-tuple-element(pair), index=0
        flat = f32[24] reshape(first)
        back = f32[4,6] reshape(flat)
        same = f32[4,6] copy(back)
        turned = f32[6,8] transpose(w), dimensions={{1,0}}
        h = f32[4,8] dot(same, turned), {MATMUL}, operand_precision={{highest,default}}
        ROOT r = f32[8,4] transpose(h), dimensions={{1,0}}""")
    result, _ = rewritten(module, "simplify")
    assert opcodes_in(result.entry) == {"dot": 1}
    assert result.entry.root.attr("operand_precision") == "{default,highest}"
    assert_same_results(module, result)
    hlo_golden(result)


def test_a_copy_that_a_bitcast_reads_stays():
    module = module_of("""
        x = f32[4,6]{1,0} parameter(0)
        turned = f32[4,6]{0,1} copy(x)
        ROOT r = f32[24]{0} bitcast(turned)""")
    assert str(rewritten(module, "simplify")[0]) == str(module)


def test_a_hoisted_mask_sinks_into_its_loop(assert_same_results, hlo_golden):
    state = "(s32[], f32[64,64], pred[64,64])"
    module = module_of(
        f"""x = f32[64,64] parameter(0)
        v = f32[64] parameter(1)
        rows = f32[64,64] broadcast(v), dimensions={{0}}
        columns = f32[64,64] broadcast(v), dimensions={{1}}
        mask = pred[64,64] compare(rows, columns), direction=LT
        zero = s32[] constant(0)
        first = {state} tuple(zero, x, mask)
        loop = {state} while(first), condition=more, body=step
        y = f32[64,64] get-tuple-element(loop), index=1
        kept = pred[64,64] get-tuple-element(loop), index=2
        ROOT r = f32[64,64] select(kept, y, x)""",
        f"""more {{
            s = {state} parameter(0)
            i = s32[] get-tuple-element(s), index=0
            three = s32[] constant(3)
            ROOT go = pred[] compare(i, three), direction=LT
        }}
        step {{
            t = {state} parameter(0)
            j = s32[] get-tuple-element(t), index=0
            h = f32[64,64] get-tuple-element(t), index=1
            m = pred[64,64] get-tuple-element(t), index=2
            one = s32[] constant(1)
            k = s32[] add(j, one)
            g = f32[64,64] sine(h)
            chosen = f32[64,64] select(m, g, h)
            ROOT next = {state} tuple(k, chosen, m)
        }}""",
    )
    result, _ = rewritten(module, "cleanup")
    assert result.entry["loop"].shape.bare == "(s32[], f32[64,64], s32[], f32[64])"
    assert_same_results(module, result)
    hlo_golden(result)


def sum_and_slice(table, groups="{{0,1,2,3}}", rows=2, root="mine"):
    return module_of(
        f"""x = f32[8,4] parameter(0)
        total = f32[8,4] all-reduce(x), channel_id=1, replica_groups={groups},
            use_global_device_ids=true, to_apply=sum
        table = s32[4] constant({table})
        device = u32[] partition-id()
        entry = s32[1] dynamic-slice(table, device), dynamic_slice_sizes={{1}}
        offset = s32[] reshape(entry)
        zero = s32[] constant(0)
        mine = f32[{rows},4] dynamic-slice(total, offset, zero), dynamic_slice_sizes={{{rows},4}}
        ROOT r = tuple({root})""",
        devices=4,
    )


@pytest.mark.parametrize(
    ("table", "groups", "rows", "expected"),
    [
        ("{0, 2, 4, 6}", "{{0,1,2,3}}", 2, "{{0,1,2,3}}"),
        ("{4, 0, 6, 2}", "{{0,1,2,3}}", 2, "{{1,3,0,2}}"),
        ("{0, 2, 4, 9}", "[1,4]<=[4]", 2, "[1,4]<=[4]"),  # a slice's offset is clamped
        ("{0, 4, 4, 0}", "{{0,1},{2,3}}", 4, "{{0,1},{3,2}}"),
    ],
    ids=["in_order", "shuffled", "clamped", "two_groups"],
)
def test_proven_offsets_make_a_reduce_scatter(table, groups, rows, expected, assert_same_results, hlo_golden):
    module = sum_and_slice(table, groups, rows)
    result, _ = rewritten(module, "reduce-scatter")
    assert opcodes_in(result.entry) == {"reduce-scatter": 1, "tuple": 1}
    assert result.find("reduce-scatter")[0].attr("replica_groups") == expected
    assert_same_results(module, result)
    hlo_golden(result)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"table": "{...}"}, "elided"),
        ({"table": "{0, 2, 2, 6}"}, "don't each keep a different 1/4"),
        ({"table": "{0, 1, 2, 3}"}, "don't each keep a different 1/4"),
        ({"table": "{0, 0, 4, 4}", "groups": "{{0,1},{2,3}}", "rows": 4}, "don't split"),
        ({"table": "{0, 2, 4, 6}", "root": "mine, total"}, "used too"),
    ],
)
def test_other_offsets_leave_the_all_reduce(options, reason):
    result, reasons = rewritten(sum_and_slice(**options), "reduce-scatter", force=True)
    assert not result.find("reduce-scatter")
    assert reason in reasons


def test_only_an_estimate_assumes_that_an_elided_table_is_in_order():
    known, elided = (hlotool.estimate(sum_and_slice(t), chip="v5p") for t in ("{0, 2, 4, 6}", "{...}"))
    assert elided.step_seconds == known.step_seconds
    assert any(
        "assumed to be in device order" in note for note in set(elided.assumptions) - set(known.assumptions)
    )
    assert not hlotool.optimize(sum_and_slice("{...}"), force=True, chip="v5p").find("reduce-scatter")


def test_computed_offsets_on_two_dimensions_past_a_reshape(assert_same_results):
    module = module_of(
        """x = f32[32] parameter(0)
        total = f32[32] all-reduce(x), channel_id=1, replica_groups={{0,1},{2,3}},
            use_global_device_ids=true, to_apply=sum
        square = f32[8,4] reshape(total)
        device = u32[] partition-id()
        two = u32[] constant(2)
        four = u32[] constant(4)
        inner = u32[] remainder(device, two)
        outer = u32[] divide(device, two)
        row = u32[] multiply(inner, four)
        column = u32[] multiply(outer, two)
        ROOT mine = f32[4,2] dynamic-slice(square, row, column), dynamic_slice_sizes={4,2}""",
        devices=4,
    )
    result, _ = rewritten(module, "reduce-scatter")
    assert result.entry.root.opcode == "reduce-scatter"
    assert_same_results(module, result)


def test_collectives_send_less(assert_same_results, hlo_golden):
    module = module_of(
        f"""x = f32[8] parameter(0)
        y = f32[8] parameter(1)
        a = f32[8] all-reduce(x), {SUM.format(1)}
        b = f32[8] all-reduce(y), {SUM.format(2)}
        both = f32[8] add(a, b)
        c = f32[8] all-reduce(x), {SUM.format(3).replace("sum", "largest")}
        mixed = f32[8] add(both, c)
        whole = f32[16] all-gather(mixed), {SUM.format(4).replace("to_apply=sum", "dimensions={0}")}
        ROOT narrow = bf16[16] convert(whole)""",
        devices=2,
    )
    result, _ = rewritten(module, "cleanup")
    assert opcodes_in(result.entry)["all-reduce"] == 2
    assert result.entry.root.opcode == "all-gather"
    assert_same_results(module, result)
    hlo_golden(result)


def test_joined_reshapes_leave_no_dead_reader_behind():
    module = module_of("""x = f32[8] parameter(0)
        a = f32[2,4] reshape(x)
        ROOT b = f32[4,2] reshape(a)""")
    assert opcodes_in(rewritten(module, "simplify")[0].entry) == {"reshape": 1}


def test_equal_reductions_of_one_matmul_become_one_ring():
    module = module_of(
        f"""x = f32[8,8] parameter(0)
        y = f32[8,8] dot(x, x), {MATMUL}
        a = f32[8,8] all-reduce(y), {SUM.format(1)}
        b = f32[8,8] all-reduce(y), {SUM.format(2)}
        ROOT r = f32[8,8] multiply(a, b)""",
        devices=2,
    )
    assert not rewritten(module, "decompose-collectives", force=True)[0].find("all-reduce")


@pytest.mark.parametrize("next_table", ["table", "reversed"])
def test_offsets_are_followed_into_a_loop_that_keeps_them(next_table, assert_same_results):
    state = "(s32[], s32[2], u32[], f32[2])"
    loop = f"""body {{
      s = {state} parameter(0)
      i = s32[] get-tuple-element(s), index=0
      table = s32[2] get-tuple-element(s), index=1
      device = u32[] get-tuple-element(s), index=2
      x = f32[2] get-tuple-element(s), index=3
      reversed = s32[2] reverse(table), dimensions={{0}}
      both = f32[4] concatenate(x, f32[2] sine(x)), dimensions={{0}}
      total = f32[4] all-reduce(both), {SUM.format(1)}
      offset = s32[1] dynamic-slice(table, device), dynamic_slice_sizes={{1}}
      mine = f32[2] dynamic-slice(total, s32[] reshape(offset)), dynamic_slice_sizes={{2}}
      ROOT next = {state} tuple(s32[] add(i, s32[] constant(1)), {next_table}, device, mine)
    }}
    test {{
      s = {state} parameter(0)
      i = s32[] get-tuple-element(s), index=0
      ROOT more = pred[] compare(i, s32[] constant(2)), direction=LT
    }}"""
    module = module_of(
        f"""x = f32[2] parameter(0)
        first = {state} tuple(s32[] constant(0), s32[2] constant({{2, 0}}), u32[] partition-id(), x)
        last = {state} while(first), condition=test, body=body
        ROOT r = f32[2] get-tuple-element(last), index=3""",
        loop,
        devices=2,
    )
    result, _ = rewritten(module, "reduce-scatter")
    assert bool(result.find("reduce-scatter")) == (next_table == "table")
    assert_same_results(module, result)
