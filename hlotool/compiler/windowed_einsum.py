"""Makes a loop of permutes of a matmul and its collective, where the TPU's partitioner would.

Evidence: the conditions are those of XLA's dot_handler.cc. Its CPU build applies the pattern from
100,000 MiB on, and the tests hold ours against it. The loops' form is that of the samples
`transformer_fsdp` and `fp8_layer`. The TPU's threshold and its times are not public: those here agree
with every compile on hand, and have been checked on no other.
"""

from __future__ import annotations

from functools import cached_property

from hlotool.analysis.replication import Replication
from hlotool.compiler.partitioning import by_cpu_partitioner, by_the_user
from hlotool.compiler.windows import emit_loop
from hlotool.hlo import Instruction, Module
from hlotool.hlo.groups import device_groups
from hlotool.machine.torus import Torus
from hlotool.passes.cleanup.dead_code import remove_dead_instructions
from hlotool.passes.decompose.axes import link_from, link_to
from hlotool.passes.decompose.legality import check_collective, obstacle_to_splitting
from hlotool.passes.decompose.sites import Refusal, Site
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import EXCERPT

_LARGEST_GROUP = 32
_SMALLEST_SEEN = 8 << 20
_VIEWS = ("convert", "copy", "transpose")


def run(module: Module, context: PassContext) -> list[str]:
    if EXCERPT in module.hints or not by_cpu_partitioner(module):
        return []
    sites = chosen_sites(module, context)
    for site in sites:
        emit_loop(site)
    for computation in {site.dots[0].computation for site in sites}:
        remove_dead_instructions(computation)
    if not sites:
        return []
    return [
        f"{len(sites)} matmuls, such as {sites[0].dots[0].name}, are timed as loops of permutes, which the "
        "TPU's partitioner is expected to make of their collectives (a windowed einsum). "
        "--flag xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000 turns that off."
    ]


def chosen_sites(module: Module, context: PassContext) -> list[Site]:
    """A matmul gets one loop at most, for the largest of its collectives."""
    switches, judge = context.machine.switches, _Judge(module, context)
    kinds = {"all-gather": switches.windows_all_gathers, "reduce-scatter": switches.windows_reduce_scatters}
    threshold = _SMALLEST_SEEN if switches.windowed_einsum_bytes is None else switches.windowed_einsum_bytes
    large = [op for op in module.find(*kinds) if kinds[op.opcode] and _whole_bytes(op) >= threshold]
    by_dot: dict[Instruction, Site] = {}
    for collective in sorted(large, key=_whole_bytes):
        site = site_of(collective)
        if site and judge.pays(site) and judge.fits_pattern(site):
            by_dot[site.dots[0]] = site
    return list(by_dot.values())


def _whole_bytes(collective: Instruction) -> int:
    return max(value.shape.unpadded_bytes for value in (collective, *collective.operands))


def site_of(collective: Instruction) -> Site | None:
    """The collective and its one matmul, if nothing else reads what lies between them."""
    size = len(device_groups(collective)[0])
    if size > _LARGEST_GROUP or collective.shape.is_tuple or by_the_user(collective):
        return None
    try:
        check_collective(collective)
    except Refusal:
        return None
    gathers, axis = collective.opcode == "all-gather", {}
    value, along = collective, collective.ints("dimensions")[0]
    while value.opcode != "dot":
        step = value.users[0] if gathers and value.users else value.operands[0]
        between = value if gathers else step
        if len(between.users) != 1 or between.is_root or step.opcode not in (*_VIEWS, "dot"):
            return None
        link = link_from(step, {value: along}, size) if gathers else link_to(step, along, size)
        if link is None or obstacle_to_splitting(step):
            return None
        axis[step] = link
        value, along = step, (link.result if gathers else link.operands[0]) or 0
    if by_the_user(value) or len(set(value.operands)) == 1:
        return None
    if gathers:
        return Site((collective,), axis, (value,), size)
    return Site((collective,), dict(reversed(axis.items())), collective.operands, size)


class _Judge:
    def __init__(self, module: Module, context: PassContext) -> None:
        self._module, self._context, self._torus = module, context, Torus(context.machine)

    @cached_property
    def _replication(self) -> Replication:
        return Replication(self._module)

    def pays(self, site: Site) -> bool:
        """XLA's own test. A ring uses one axis of the torus, where the collective uses all that it spans."""
        footprint = self._torus.footprint(device_groups(site.collectives[0]))
        if footprint.slices > 1:
            return False
        axes = max(len(footprint.spans), 1)
        two_links_both_ways = 4 * self._context.machine.chip.link_bandwidth
        native = _whole_bytes(site.collectives[0]) / (axes * two_links_both_ways)
        ring, matmul = axes * native, self._context.cost.op(site.dots[0]).seconds
        return max(matmul, ring) + 2 * ring / site.blocks < (matmul + native) * (1 - 1e-9)

    def fits_pattern(self, site: Site) -> bool:
        """XLA first sets aside the other mesh axes. It can if each splits another dimension of the result."""
        (collective,), (dot,) = site.collectives, site.dots
        groups, versions = device_groups(collective), self._replication.versions
        if any(map(_is_summed_again, (dot if site.gathers else collective).users)):
            return False
        is_told = any(argument.attr("sharding") for argument in self._module.entry.parameters)
        if site.gathers and not is_told and len(groups) > 1:
            return False
        devices = sum(map(len, groups))
        if versions(dot) < devices:
            return False
        if site.gathers:
            other = next(x for x in dot.operands if x is not collective and x not in site.axis)
            is_sum = site.dimension(dot) is None
            return versions(collective.operands[0]) == devices and (is_sum or versions(other) == devices)
        cut, other = dot.operands if site.axis[dot].operands[1] is None else dot.operands[::-1]
        has_one_free_dimension = cut.shape.rank == len(dot.ints("lhs_contracting_dims")) + 1
        return not has_one_free_dimension or versions(cut) <= versions(other)


def _is_summed_again(user: Instruction) -> bool:
    if user.opcode in (*_VIEWS, "reshape"):
        return any(map(_is_summed_again, user.users))
    return user.opcode in ("all-reduce", "reduce-scatter") and not by_the_user(user)
