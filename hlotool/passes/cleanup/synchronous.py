"""Turns every asynchronous form of a collective back into the plain instruction."""

from __future__ import annotations

from collections.abc import Callable

from hlotool.analysis.aliasing import aliases
from hlotool.analysis.asynchronous import FUSED_DONE, FUSED_START, done_of, fused_chain, fused_marker
from hlotool.hlo import Builder, Computation, Instruction, Module, Shape, opcodes
from hlotool.rewrite import collectives_in

_WRAPPER_ONLY = ("async_execution_thread", "output_to_operand_aliasing")
_LAUNCH_CALLS = ("PrepareAsyncCallStart", "PrepareAsyncCallDone")


def make_synchronous(module: Module) -> int:
    """Returns how many transfers it rewrote. Prefetches, host transfers and send/recv stay as they are."""
    count = sum(len(join_collectives(computation)) for computation in module.control_computations())
    if count:
        module.remove_unused_computations()
    return count


def inline_offloads(module: Module) -> None:
    """Brings back the copies, gathers and other plain work that the compiler gave to a SparseCore."""
    for computation in module.callees_first((module.entry,)):
        joiner = _Joiner(computation)
        for start in computation.find(*(f"{wrapper}-start" for wrapper in opcodes.WRAPS)):
            inside = module.callees_first(start.callees)
            done, has_kernel = done_of(start), any(callee.find("custom-call") for callee in inside)
            if done and start.string("async_execution_thread") == "sparsecore" and not has_kernel:
                joiner.join_pair(start, done)
                for callee in inside:
                    callee.attrs.pop("execution_thread", None)
        joiner.finish()
    module.remove_unused_computations()


def join_collectives(
    computation: Computation, keep: Callable[[Instruction], bool] = lambda start: False
) -> dict[Instruction, tuple[int, int]]:
    """Joins all but the starts to `keep`. Gives each result with the places that its two ends had."""
    joiner = _Joiner(computation)
    for instruction in computation.instructions:
        if opcodes.is_async_start(instruction.opcode):
            done = done_of(instruction)
            if done and collectives_in(instruction) and not keep(instruction):
                joiner.join_pair(instruction, done)
        elif fused_marker(instruction, FUSED_DONE):
            joiner.join_fused(instruction)
    return joiner.finish()


class _Joiner:
    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._place = {instruction: n for n, instruction in enumerate(computation.instructions)}
        self._spans: dict[Instruction, tuple[int, int]] = {}
        self._builder = Builder(computation)

    def finish(self) -> dict[Instruction, tuple[int, int]]:
        if self._spans:
            computation = self._computation
            computation.reorder(sorted(computation.instructions, key=self._place.__getitem__))
            computation.root.set_operands(computation.root.operands)  # an edit puts operands first again
        return self._spans

    def join_pair(self, start: Instruction, done: Instruction) -> None:
        made: list[Instruction] = []
        if opcodes.synchronous(start.opcode) in opcodes.WRAPS:
            result = self._inline(start.callees[0].root, _arguments(start), made)
        else:
            result = self._builder.clone(start, start.operands, shape=done.shape)
            result.opcode = opcodes.synchronous(start.opcode)
            result.name = self._computation.module.unique_name(start.name.replace("-start", "") or "joined")
            for name in _WRAPPER_ONLY:
                result.attrs.pop(name, None)
            made.append(result)
        self._settle(made, start, done)
        self._hand_over_edges(start, done, made)
        done.replace_uses_with(result)
        self._remove(done)

    def join_fused(self, done: Instruction) -> None:
        """The collective is written in a start fusion, in each compute step and in `done`, but runs once."""
        chain = fused_chain(done)
        if not chain:
            return
        *steps, start = chain
        for step in steps:
            self._strip(step)
        opened, closed = fused_marker(start, FUSED_START), fused_marker(done, FUSED_DONE)
        assert opened and closed  # they end the chain
        made: list[Instruction] = []
        collective = self._inline(opened.operands[0], _arguments(start), made)
        result = self._inline(done.callees[0].root, {**_arguments(done), closed: collective}, made)
        self._settle(made, start, done)
        self._hand_over_edges(start, done, made)
        done.replace_uses_with(result)
        for element in start.users:
            if element.opcode == "get-tuple-element" and element.integer("index") == 0:
                element.replace_uses_with(collective.operands[0])
        self._remove(done)
        for element in start.users:
            self._remove(element)

    def _strip(self, step: Instruction) -> None:
        """Leaves a step only its compute. What it merely passed on goes round it."""
        inner, arguments = step.callees[0], _arguments(step)
        outputs = inner.root.operands
        passed = {n: arguments[output] for n, output in enumerate(outputs) if output in arguments}
        shared = [(out, source) for out, source in aliases(step.attr("output_to_operand_aliasing")) if out]
        for out, source in shared:
            if outputs[out[0]].opcode in opcodes.COLLECTIVE:
                passed[out[0]] = step.operands[source[0]]
        kept = [n for n in range(len(outputs)) if n not in passed]
        for element in step.users:
            index = element.integer("index")
            if index in passed:
                self._computation.replace(element, passed[index])
            elif len(kept) == 1:
                self._computation.replace(element, step)
            else:
                element.attrs["index"] = str(kept.index(index))
        if len(kept) == 1:
            inner.root = outputs[kept[0]]
        else:
            inner.root.set_operands(outputs[n] for n in kept)
            inner.root.shape = Shape.tuple_of(outputs[n].shape for n in kept)
        numbers = _drop_unused(inner)
        step.shape = inner.root.shape
        step.set_operands(step.operands[number] for number in numbers)
        still_shared = [
            f"{{{kept.index(out[0]) if len(kept) > 1 else ''}}}: ({numbers.index(source[0])}, {{}})"
            for out, source in shared
            if out[0] in kept and source[0] in numbers
        ]
        step.attrs.pop("output_to_operand_aliasing", None)
        if still_shared:
            step.attrs["output_to_operand_aliasing"] = "{" + ", ".join(still_shared) + "}"

    def _inline(
        self, wanted: Instruction, copies: dict[Instruction, Instruction], made: list[Instruction]
    ) -> Instruction:
        """Copies out what `wanted` needs of its computation, and so not the launch's bookkeeping."""
        needed = {wanted}
        for inner in reversed(wanted.computation.instructions):
            if inner in needed and inner not in copies:
                needed.update(inner.operands)
        for inner in wanted.computation.instructions:
            if inner not in needed or inner in copies:
                continue
            operands = [copies[operand] for operand in inner.operands]
            if inner.opcode == "call":
                callee = inner.callees[0]
                given = dict(zip(callee.parameters, operands, strict=True))
                copies[inner] = self._inline(callee.root, given, made)
                continue
            copy = copies[inner] = self._builder.clone(inner, operands)
            made.append(copy)
            if copy.opcode in opcodes.COLLECTIVE:
                copy.attrs.pop("backend_config", None)  # it says who drove the transfer
                if copy.mentions("chain_id"):
                    copy.attrs.pop("frontend_attributes", None)
            for callee in copy.callees:
                callee.attrs.pop("execution_thread", None)
        return copies[wanted]

    def _settle(self, made: list[Instruction], start: Instruction, done: Instruction) -> None:
        """A transfer that grows its data runs where it was awaited, any other where it was started."""
        grows = done.shape.size_bytes > sum(operand.shape.size_bytes for operand in start.operands)
        span = self._place[start], self._place[done]
        for instruction in made:
            self._place[instruction] = self._place[done if grows else start]
            if collectives_in(instruction):
                self._spans[instruction] = span

    def _hand_over_edges(self, start: Instruction, done: Instruction, made: list[Instruction]) -> None:
        """An edge that only held work inside the transfer's window has nothing left to say."""
        place, collectives = self._place, [new for new in made if new in self._spans]
        before = [*start.control_predecessors, *done.control_predecessors]
        after = [*self._computation.control_successors(start), *self._computation.control_successors(done)]
        for new in collectives if before or after else ():
            new.set_control_predecessors(
                other for other in before if place[other] < place[new] and other is not start
            )
            for other in after:
                if place[other] > place[new] and other is not done:
                    other.set_control_predecessors([*other.control_predecessors, new])
        for end in (start, done) if before or after else ():
            end.set_control_predecessors(())

    def _remove(self, first: Instruction) -> None:
        """Removes it, and the parts of its transfer that nothing else reads."""
        pending = [first]
        while pending:
            dead = pending.pop()
            if dead in self._computation and not dead.users and not dead.is_root:
                self._computation.remove(dead)
                pending += [operand for operand in dead.operands if _is_transfer_part(operand)]


def _is_transfer_part(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    if opcode == "custom-call":
        return instruction.string("custom_call_target") in _LAUNCH_CALLS
    if opcode == "fusion":
        return bool(fused_marker(instruction, FUSED_START))
    return opcode == "get-tuple-element" or opcode.endswith(("-start", "-update"))


def _arguments(caller: Instruction) -> dict[Instruction, Instruction]:
    return dict(zip(caller.callees[0].parameters, caller.operands, strict=True))


def _drop_unused(computation: Computation) -> list[int]:
    """Removes dead instructions and parameters. Returns the numbers that the remaining ones had."""
    for instruction in reversed(computation.instructions):
        if not instruction.users and not instruction.is_root:
            computation.remove(instruction)
    numbers = [parameter.parameter_number for parameter in computation.parameters]
    for number, parameter in enumerate(computation.parameters):
        parameter.payload = str(number)
    return numbers
