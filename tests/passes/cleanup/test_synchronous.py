from hlotool import PassContext
from hlotool.hlo import parse, verify
from hlotool.passes.cleanup.synchronous import make_synchronous
from hlotool.passes.schedule import Schedule
from hlotool.tools.analyze.modelling import cost_model

GATHER = "channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true, dimensions={0}"
SHARD, WHOLE, FLAG = "f32[2,8]", "f32[8,8]", "u32[]{:S(2)}"
HEADER = "HloModule m, is_scheduled=true, num_partitions=4\n"

FUSED_WITH_COMPUTE = f"""{HEADER}
opening {{
  o0 = {SHARD} parameter(0)
  og = {WHOLE} all-gather(o0), {GATHER}
  ROOT oc = ({SHARD}, {WHOLE}, {FLAG}) custom-call(og), custom_call_target="AsyncCollectiveStart"
}}
stepping {{
  s0 = {SHARD} parameter(0)
  s1 = {WHOLE} parameter(1)
  s2 = {FLAG} parameter(2)
  s3 = {WHOLE} parameter(3)
  sd = {WHOLE} dot(s3, s3), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  sg = {WHOLE} all-gather(s0), {GATHER}
  ROOT st = ({WHOLE}, {SHARD}, {WHOLE}, {WHOLE}, {FLAG}) tuple(sd, s0, s1, sg, s2)
}}
closing {{
  c0 = {SHARD} parameter(0)
  c1 = {WHOLE} parameter(1)
  c2 = {FLAG} parameter(2)
  cg = {WHOLE} all-gather(c0), {GATHER}
  ROOT cc = {WHOLE} custom-call(c0, c1, cg, c2), custom_call_target="AsyncCollectiveDone"
}}
ENTRY main {{
  shard = {SHARD} parameter(0)
  x = {WHOLE} parameter(1)
  start = fusion(shard), kind=kCustom, calls=opening
  a0 = get-tuple-element(start), index=0
  a1 = get-tuple-element(start), index=1
  a2 = get-tuple-element(start), index=2
  step = fusion(a0, a1, a2, x), kind=kOutput, calls=stepping,
    output_to_operand_aliasing={{{{1}}: (0, {{}}), {{2}}: (1, {{}}), {{3}}: (1, {{}}), {{4}}: (2, {{}})}}
  square = get-tuple-element(step), index=0
  b0 = get-tuple-element(step), index=1
  b1 = get-tuple-element(step), index=2
  b2 = get-tuple-element(step), index=4
  done = fusion(b0, b1, b2), kind=kCustom, calls=closing
  ROOT sum = add(square, done)
}}"""

OFFLOADED = f"""{HEADER}
work {{
  w0 = {SHARD} parameter(0)
  w1 = token[] parameter(1)
  noop = {SHARD} custom-call(w0), custom_call_target="Noop", custom_call_has_side_effect=true
  ROOT wg = {WHOLE} all-gather(w0), {GATHER}, backend_config={{"device_type":"DEVICE_TYPE_SPARSECORE"}}
}}, execution_thread="sparsecore"
ENTRY main {{
  shard = {SHARD} parameter(0)
  x = {WHOLE} parameter(1)
  asked = s32[] custom-call(), custom_call_target="PrepareAsyncCallStart"
  ready = token[] custom-call(asked), custom_call_target="PrepareAsyncCallDone"
  start = (({SHARD}, token[]), {WHOLE}) call-start(shard, ready), to_apply=work,
    async_execution_thread="sparsecore"
  fetch = ({WHOLE}, {WHOLE}, u32[]) copy-start(x)
  square = {WHOLE} dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  done = {WHOLE} call-done(start)
  fetched = {WHOLE} copy-done(fetch)
  ROOT t = tuple(square, done, fetched)
}}"""


def opcodes_of(computation):
    return [instruction.opcode for instruction in computation if instruction.opcode != "parameter"]


def rescheduled(text, collectives):
    module = parse(text)
    Schedule(like_xla=True).run(module, PassContext(cost_model(module, chip="v6e", collectives=collectives)))
    verify(module)
    return module


def test_a_collective_fused_with_compute_happens_once(assert_same_results):
    module = parse(FUSED_WITH_COMPUTE)
    assert make_synchronous(module) == 1
    verify(module)
    assert opcodes_of(module.entry) == ["fusion", "all-gather", "add"]
    assert opcodes_of(module.entry["step"].callees[0]) == ["dot"]
    plain = f"""{HEADER} ENTRY main {{
      shard = {SHARD} parameter(0)
      x = {WHOLE} parameter(1)
      square = {WHOLE} dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
      gathered = {WHOLE} all-gather(shard), {GATHER}
      ROOT sum = add(square, gathered)
    }}"""
    assert_same_results(plain, module)


def test_an_offloaded_collective_leaves_its_wrapper_and_prefetches_stay():
    module = parse(OFFLOADED)
    assert make_synchronous(module) == 1
    verify(module)
    assert opcodes_of(module.entry) == ["copy-start", "dot", "all-gather", "copy-done", "tuple"]
    assert "sparsecore" not in str(module).lower()


def test_another_driver_keeps_both_ends_in_place():
    fused = rescheduled(FUSED_WITH_COMPUTE, "sparsecore")
    assert opcodes_of(fused.entry) == ["all-gather-start", "fusion", "all-gather-done", "add"]
    offloaded = opcodes_of(rescheduled(OFFLOADED, "fused").entry)
    assert offloaded == ["all-gather-start", "copy-start", "dot", "all-gather-done", "copy-done", "tuple"]


def test_the_same_driver_keeps_the_compilers_wrapper():
    assert str(rescheduled(OFFLOADED, "sparsecore")) == str(parse(OFFLOADED))


def test_control_edges_around_a_pair_are_kept():
    module = parse(f"""{HEADER} ENTRY main {{
      shard = {SHARD} parameter(0)
      before = {SHARD} negate(shard)
      start = ({SHARD}, {WHOLE}) all-gather-start(shard), {GATHER}, control-predecessors={{before}}
      during = {SHARD} abs(shard), control-predecessors={{start}}
      done = {WHOLE} all-gather-done(start), control-predecessors={{during}}
      after = {SHARD} tanh(shard), control-predecessors={{done}}
      ROOT t = tuple(before, during, done, after)
    }}""")
    make_synchronous(module)
    verify(module)
    (gather,) = module.entry.find("all-gather")
    assert module.entry["before"] in gather.control_predecessors
    assert gather in module.entry["after"].control_predecessors
