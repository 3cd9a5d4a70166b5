"""The kit that every pass is written with, built in or not. docs/kit.md describes these names."""

from hlotool.analysis.collectives import collectives_in
from hlotool.analysis.divergence import computations_free_to_change
from hlotool.analysis.effects import Effects, main_computations, ordered_by_hand, touches_host
from hlotool.hlo import Builder, attributes, opcodes
from hlotool.hlo.groups import device_groups
from hlotool.rewrite.combined import combine, combining_key, detach, independent_sets
from hlotool.rewrite.copies import caller_counts, renew_channel, scratch_copy, scratch_module
from hlotool.rewrite.loop import Loop
from hlotool.rewrite.matching import Pattern
from hlotool.rewrite.replacing import remove_dead_instructions, replace_each

__all__ = [
    "Builder",
    "Effects",
    "Loop",
    "Pattern",
    "attributes",
    "caller_counts",
    "collectives_in",
    "combine",
    "combining_key",
    "computations_free_to_change",
    "detach",
    "device_groups",
    "independent_sets",
    "main_computations",
    "opcodes",
    "ordered_by_hand",
    "remove_dead_instructions",
    "renew_channel",
    "replace_each",
    "scratch_copy",
    "scratch_module",
    "touches_host",
]
