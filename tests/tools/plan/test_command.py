"""Plans of scripts that are run as they stand."""

import json
import shlex

import pytest

from hlotool import HloError
from hlotool.machine.machine import resolve_machine
from hlotool.tools.plan.command import given_tokens
from hlotool.tools.plan.goal import machines_for
from hlotool.tools.plan.space import Candidate

SCRIPT = """
import pathlib, sys
import jax, jax.numpy as jnp
from settings import batch, phase

with pathlib.Path(f"{batch}{phase}.log").open("w") as log:
    print(sys.argv[3:], file=log)
assert batch != 3, "three is a crowd"
rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
tokens = jnp.zeros((batch, 1024 if phase == "prefill" else 1), jnp.int32, device=rows)
cache = jnp.zeros((batch, 1 << 30), jnp.int8, device=rows)  # 1 GiB a sequence
jax.jit(lambda cache, tokens: cache + tokens.max(1, keepdims=True).astype(cache.dtype), donate_argnums=0)(cache, tokens)
"""
# Were this imported once for all candidates, each would have the defaults.
SETTINGS = "import sys; batch, phase = sys.argv[1:3] or (4, 'train'); batch = int(batch)"
AWKWARD = "it's $HOME; {a: 1} `x`"


def test_a_command_is_ranked_saved_and_given_back_to_launch(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)
    (tmp_path / "serve.py").write_text(SCRIPT)
    (tmp_path / "settings.py").write_text(SETTINGS)
    options = "-m serve --chip v5litepod-4 -j1 --save saved --vmem-limit 32MiB --each phase"
    choices = "--choice batch=3,8,64,128 --choice phase=prefill,decode --max-latency decode=1us"

    def plan(*more):
        return cli("plan", *options.split(), *choices.split(), *more, "--", "{batch}", "{phase}", AWKWARD)

    result = plan("--format", "json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1  # no decode is quick enough
    assert (tmp_path / "8decode.log").read_text() == f"{[AWKWARD]}\n"
    prefill, decode = report["rankings"]
    assert (prefill["best"]["tokens"], prefill["best"]["tokens_from"]) == (8192, "tokens int32[8,1024]")
    assert (decode["best"], decode["largest"]["tokens"], decode["larger_may_fit"]) == (None, 8, False)
    lost = {
        e["choices"]["batch"]: (e["status"], e["reason"]) for e in report["dropped"] if "decode" in e["name"]
    }
    assert lost[3] == ("refused", "three is a crowd")
    assert [lost[batch][0] for batch in (8, 64, 128)] == ["too-slow", "too-large", "skipped"]
    assert not list(tmp_path.glob("128*"))

    for log in tmp_path.glob("*.log"):
        log.unlink()
    text = plan("--tokens", "{batch}*{devices}/2").stdout
    assert not list(tmp_path.glob("*.log"))  # all was saved
    assert "16, from --tokens" in text
    assert shlex.split(text.splitlines()[-1]) == [
        "LIBTPU_INIT_ARGS=--xla_tpu_scoped_vmem_limit_kib=32768",
        *("python", "-m", "serve", "8", "prefill", AWKWARD),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--choice batch=1 --choice tp=1,2", "no argument of the script holds {tp}"),
        ("--choice batch=1 --each phase", "there is no choice 'phase'"),
        ("--choice batch=1 --max-latency decode=5ms", "no ranking is for 'decode'"),
        ("--choice batch=1 --max-latency 5", "can't read '5'"),
        ("--choice batch=1 --tokens {batch}*{length}", "can't read '1*{length}'"),
        ("--choice batch=1 --chip v4i --rank-by price", "v4i has no price"),
        ("--batch 4", "go after `--`"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(tmp_path, cli, options, message):
    (tmp_path / "train.py").write_text("")
    given = f"{tmp_path}/train.py --save {tmp_path}/saved --chip v5e --topology 4 {options} -- {{batch}}"
    result = cli("plan", *given.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_each_chip_is_tried_in_the_topologies_that_it_can_have():
    found = machines_for(["v5e", "v5p", "v6e-8"], ["4x4", "2x2x4", "64"], {})
    assert [(machine.chip.name, machine.chips) for machine in found.values()] == [
        *[("v5e", 16), ("v5e", 64), ("v5p", 16), ("v5p", 16), ("v5p", 64), ("v6e", 8)]
    ]
    with pytest.raises(HloError, match="no topology 2x2x4"):
        machines_for(["v5e"], ["4x4", "2x2x4"], {})


def test_a_formula_for_tokens():
    candidate, machine = Candidate({"tp": 2}, {"batch": 0.5}), resolve_machine(None, chip="v5litepod-16")
    assert given_tokens("{batch} * {devices} / {tp} * 8,192", candidate, machine) == 32768
