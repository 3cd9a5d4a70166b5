"""The step's time by part of the model: attention, experts and so on. Names are all there is to go by."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePosixPath

from hlotool.analysis.origins import Origins
from hlotool.analysis.values import Value
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.sources import call_stack
from hlotool.tools.analyze.breakdowns.totals import PlacedOp, Total, grouped

UNNAMED = "not named"
# The first that matches wins: an expert's MLP is in the experts, and rotary embedding is attention.
_WORDS = {
    "attention": r"attention|attn|mha|mla|splash|flash|rotary|rope"
    r"|qkv|query|w ?[qkv]|[qkv] proj|(?:key|value)$",
    "experts": r"moe|experts?|router|routed|t?gmm|megablox|ragged",
    "MLP": r"mlp|ffn|ffw|feed ?forward|(?:up|down|gate) proj|w (?:up|down|gate|in)|(?:up|down)$",
    "output and loss": r"logits?|(?:lm|output) head|unembed\w*|loss|cross entropy|xent",
    "embedding": r"embed\w*",
    "norms": r"(?:layer|rms|batch|group)?norm|normalizations?",
    "convolutions": r"conv",
}
_PATTERNS = {part: re.compile(rf"\b(?:{words})\b") for part, words in _WORDS.items()}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def by_part(ops: Sequence[PlacedOp], origins: Origins) -> list[Total]:
    parts = {placed: _named(placed, origins) for placed in ops if placed.op.step_seconds}
    # A weight's gradient reads no weight, but it shares a line, or its FLOPs, with the matmul that does.
    for likeness in (_line, _flops, _line, lambda placed: placed.described):
        known = defaultdict(set)
        for placed, part in parts.items():
            if part and (key := likeness(placed)):
                known[key].add(part)
        for placed, part in parts.items():
            if not part and len(found := known[likeness(placed)]) == 1:
                [parts[placed]] = found
    return grouped(parts, lambda placed: parts[placed] or UNNAMED)


def _line(placed: PlacedOp) -> object:
    return placed.source and (placed.source, placed.scope.path)


def _flops(placed: PlacedOp) -> object:
    return placed.op.cost.matmul_flops


def _named(placed: PlacedOp, origins: Origins) -> str:
    if placed.scope.phase == "other":
        return "optimizer"
    return (
        _part(" ".join(placed.scope.path))
        or next(filter(None, (_part(origins.argument(Value(each))) for each in _weights(placed))), "")
        or _called_in(placed.described)
    )


def _called_in(instruction: Instruction) -> str:
    """The whole model is called from a loss function, so that counts only as the innermost call."""
    calls = [_part(f"{each.function} {_stem(each.file)}") for each in call_stack(instruction)]
    found = {*calls[:1], *(part for part in calls[1:] if part != "output and loss")}
    return next((part for part in _WORDS if part in found), "")


@lru_cache(maxsize=1 << 10)
def _stem(file: str) -> str:
    return PurePosixPath(file).stem


def _weights(placed: PlacedOp) -> Iterable[Instruction]:
    instruction, cost = placed.op.instruction, placed.op.cost
    if cost.matmul_flops and not cost.is_kernel:
        return [operand for matmul in _matmuls(instruction) for operand in matmul.operands]
    return instruction.operands[:1] if cost.transfer else ()


def _matmuls(instruction: Instruction) -> Iterator[Instruction]:
    if instruction.opcode in opcodes.MATMUL:
        yield instruction
    elif instruction.opcode == "fusion":
        for inner in instruction.callees[0]:
            yield from _matmuls(inner)


@lru_cache(maxsize=1 << 14)
def _part(names: str) -> str:
    words = " ".join(_WORD.findall(names.replace("MoE", "Moe"))).lower()
    return next((part for part, pattern in _PATTERNS.items() if pattern.search(words)), "")
