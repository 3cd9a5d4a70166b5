import re

import pytest

import hlotool

TEXT = """HloModule m
ENTRY e {
  a = f32[4,8] parameter(0)
  odd = f32[4,8] next-years-op(a), knob=1
  n = f32[4,8] negate(odd), next_years_attribute=2
  ROOT r = f32[4,8] reverse(n), dimensions={0}
}"""


def run(edit):
    def my_pass(module, context):
        return edit(module.entry.root, hlotool.Builder(module.entry))

    return hlotool.optimize(hlotool.parse(TEXT), passes=[my_pass])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda r, b: b.op("mutliply", r, r, shape=r.shape), "no opcode mutliply (did you mean multiply?)"),
        (lambda r, b: b.op("mutliply", r, r), "no opcode mutliply (did you mean multiply?)"),
        (lambda r, b: b.op("all_reduce-start", r, shape=r.shape), "no opcode all_reduce-start"),
        (lambda r, b: setattr(r, "opcode", "revrese"), "no opcode revrese"),
        (lambda r, b: setattr(r, "opcode", "negate"), "negate has no attribute dimensions"),
        (lambda r, b: b.op("reverse", r, dimension=[0]), "no attribute dimension (did you mean dimensions?)"),
        (lambda r, b: r.attrs.update(shardng="{replicated}"), "reverse has no attribute shardng"),
        (lambda r, b: hlotool.parse(TEXT.replace("dimensions", "dims")), "reverse has no attribute dims"),
        (lambda r, b: r.attrs.update(dimensions=[1]), "dimensions must be HLO text"),
        (lambda r, b: r.attrs.update(metadata=None), "metadata must be HLO text"),
        (lambda r, b: r.computation.module.attrs.update(replica_count=2), "replica_count must be HLO text"),
    ],
)
def test_a_pass_that_misspells_is_named(edit, message):
    with pytest.raises(hlotool.HloError, match=f"the pass my.pass .*{re.escape(message)}"):
        run(edit)


def test_unknown_names_of_the_input_may_be_kept_edited_and_copied():
    def edit(root, b):
        negate, odd = b.computation["n"], b.computation["odd"]
        negate.attrs["next_years_attribute"] = odd.attrs["knob"] = "3"
        root.set_operand(0, b.clone(odd, [b.op("abs", negate, next_years_attribute=4)]))

    text = str(run(edit))
    assert text.count("knob=3") == text.count("next_years_attribute=") == 2
