from dataclasses import dataclass

import pytest

from hlotool import PassContext
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module, parse, verify
from hlotool.passes.schedule import Schedule
from hlotool.tools.analyze.modelling import cost_model

HEADER = """HloModule step_spmd, num_partitions=4

sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
"""
SHORTHANDS = {
    "ALL": "channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true",
    "RING": "channel_id=2, source_target_pairs={{0,1},{1,2},{2,3},{3,0}}",
    "MATMUL": "lhs_contracting_dims={1}, rhs_contracting_dims={0}",
}


@dataclass
class Scheduled:
    module: Module
    context: PassContext

    @property
    def estimate(self) -> Estimate:
        return self.context.cost.estimate(self.module)

    @property
    def names(self):
        return [instruction.name for instruction in self.module.entry.instructions]

    @property
    def changes(self):
        return "\n".join(remark.text for remark in self.context.changes)

    @property
    def refusals(self):
        return "\n".join(remark.text for remark in self.context.refusals)


@pytest.fixture(scope="session")
def program():
    """A module for four devices from its computations, with `sum` and the shorthands above at hand."""

    def build(text):
        for short, full in SHORTHANDS.items():
            text = text.replace(short, full)
        return parse(HEADER + text)

    return build


@pytest.fixture(scope="session")
def schedule():
    def run(module, *, force=False, chip="v5p", collectives="sparsecore", **options):
        module = module.copy()
        context = PassContext(cost_model(module, chip=chip, collectives=collectives), force=force)
        Schedule(**options).run(module, context)
        verify(parse(str(module)))
        assert module.is_scheduled
        return Scheduled(module, context)

    return run
