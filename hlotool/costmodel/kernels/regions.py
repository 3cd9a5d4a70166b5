"""What can be told of a kernel's regions without running them."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.hlo import kernel as k


def walk(region: k.Region) -> Iterator[k.Statement]:
    """The region, and every statement and region inside it."""
    pending: list[k.Statement] = [region]
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, k.Scalar):
            continue
        match statement:
            case k.Region():
                pending += statement.statements
            case k.If():
                pending += (statement.then, statement.otherwise)
            case k.For():
                pending.append(statement.body)
            case k.While():
                pending += (statement.test, statement.body)


def static_cost(region: k.Region) -> tuple[float, int, int]:
    """FLOPs, DMAs and vector work as written, to choose between branches."""
    statements = list(walk(region))
    works = [each.work for each in statements if isinstance(each, k.Region)]
    return (
        sum(matmul.flops for work in works for matmul in work.matmuls),
        sum(isinstance(each, k.Copy) for each in statements),
        sum(work.vector_ops + work.transcendentals + work.cross_lane_elements for work in works),
    )


def is_pipeline(loop: k.For) -> bool:
    """Whether a loop is a grid written by hand: the innermost one that both moves data and computes."""

    def moves_and_computes(region: k.Region) -> bool:
        flops, copies, vector_work = static_cost(region)
        return bool(copies and flops + vector_work)

    inner = (each.body for each in walk(loop.body) if isinstance(each, k.For))
    return moves_and_computes(loop.body) and not any(map(moves_and_computes, inner))
