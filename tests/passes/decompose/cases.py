"""Small per-device programs, one for each pattern that the pass knows."""

import math
from itertools import product

from hlotool import PassContext
from hlotool.costmodel.model import CostModel
from hlotool.hlo import parse, verify
from hlotool.hlo.groups import groups_text
from hlotool.hlo.stages import device_count
from hlotool.machine.machine import resolve_machine
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.decompose import DecomposeCollectives

MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={1}"


def decompose(module, *, force=True, chip="v5p", topology=None, **options):
    """The rewritten copy of a module or its text, and the context with the pass's remarks."""
    module = parse(module) if isinstance(module, str) else module.copy()
    machine = resolve_machine(device_count(module), chip=chip, topology=topology)
    context = PassContext(CostModel(machine), force=force)
    to_dataflow(module)
    DecomposeCollectives(**options).run(module, context)
    verify(module)
    return module, context


def program(devices, body, *, dtype="f32", reducer="add", others=""):
    return f"""HloModule case, num_partitions={devices}

sum {{
  a = {dtype}[] parameter(0)
  b = {dtype}[] parameter(1)
  ROOT c = {dtype}[] {reducer}(a, b)
}}
{others}
ENTRY main {{
{body}
}}
"""


def over(groups):
    return f"channel_id=1, replica_groups={groups_text(groups)}, use_global_device_ids=true"


def mesh_groups(mesh, axis, order=None):
    """The groups along one axis of a mesh whose devices are listed in `order`."""
    order = order or range(math.prod(mesh))
    groups = {}
    for device, at in zip(order, product(*map(range, mesh)), strict=True):
        groups.setdefault(at[:axis] + at[axis + 1 :], []).append(device)
    return list(groups.values())


def array(dtype, dims):
    return f"{dtype}[{','.join(map(str, dims))}]"


def operand(name, number, dims, dtype, gathers=None):
    """A parameter, gathered if `gathers` is a dimension and groups."""
    if gathers is None:
        return f"  {name} = {array(dtype, dims)} parameter({number})"
    along, groups = gathers
    shard = [n // len(groups[0]) if d == along else n for d, n in enumerate(dims)]
    return f"""  {name}_shard = {array(dtype, shard)} parameter({number})
  {name} = {array(dtype, dims)} all-gather({name}_shard), {over(groups)}, dimensions={{{along}}}"""


def matmul(devices, sizes, *, lhs=None, rhs=None, scatter=None, reduce=None, dtype="f32"):
    """`[b, m, k] x [b, k, n]`, with collectives around it."""
    b, m, k, n = sizes
    lines = [operand("x", 0, (b, m, k), dtype, lhs), operand("w", 1, (b, k, n), dtype, rhs)]
    lines.append(f"  y = {array(dtype, (b, m, n))} dot(x, w), {BATCHED}")
    if scatter:
        along, groups = scatter
        shard = [size // len(groups[0]) if d == along else size for d, size in enumerate((b, m, n))]
        attributes = f"{over(groups)}, dimensions={{{along}}}, to_apply=sum"
        lines.append(f"  z = {array(dtype, shard)} reduce-scatter(y), {attributes}")
    if reduce:
        lines.append(f"  z = {array(dtype, (b, m, n))} all-reduce(y), {over(reduce)}, to_apply=sum")
    return program(devices, "\n".join(lines), dtype=dtype)
