import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest

from hlotool import HloError
from hlotool.xla.worker import ChildError, Worker, WorkerPool, run_in_child

pytestmark = pytest.mark.usefixtures("fresh_children")


def run_code(code, **options):
    return run_in_child("builtins:exec", code, doing="testing", **options)


def test_a_function_is_given_by_name_or_by_value():
    assert run_in_child("operator:mul", 6, 7, doing="multiplying") == 42
    assert run_in_child(os.getpid, doing="asking") != os.getpid()


def test_the_child_has_the_devices_asked_for():
    assert run_in_child("jax:device_count", doing="counting", devices=3) == 3


def test_an_hlo_error_arrives_whole():
    with pytest.raises(HloError) as caught:
        run_code("from hlotool import HloError; raise HloError('bad', hint='fix it', line=3)")
    assert str(caught.value) == "line 3: bad\nfix it"


def test_another_exception_is_named_and_keeps_its_traceback():
    with pytest.raises(ChildError, match="testing failed: ZeroDivisionError") as caught:
        run_code("1 / 0", hint="Don't.")
    assert caught.value.hint == "Don't."
    assert "Traceback" in caught.value.log


def test_an_abort_gives_the_failed_check():
    with pytest.raises(ChildError, match=r"crashed while testing: Check failed: a == b$"):
        run_code("import os; print('F0102 03:04:05.6 7 shape.cc:8] Check failed: a == b'); os.abort()")


def test_a_silent_crash_gives_the_signal():
    with pytest.raises(ChildError, match="Segmentation fault"):
        run_code("import signal; signal.raise_signal(signal.SIGSEGV)")


def test_a_hang_is_stopped():
    with pytest.raises(ChildError, match=r"still testing after 0\.2 s") as caught:
        run_code("import time; time.sleep(60)", timeout=0.2)
    assert caught.value.timed_out


@pytest.mark.parametrize("then", ["time.sleep(60)", "os.abort()"])
def test_an_early_result_wins_and_ends_the_child(then):
    lines = []
    pid = run_code(
        f"import os, time; print(os.getpid()); {then}",
        on_output=lines.append,
        until=lambda: int(lines[0]) if lines else None,
    )
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_pool_keeps_a_sound_worker_and_replaces_a_dead_one():
    with contextlib.closing(WorkerPool(Worker)) as pool:

        def call(function, *args):
            return pool.call(function, *args, doing="testing", timeout=60)

        first = call("os:getpid")
        with pytest.raises(HloError, match="bad"):
            call("builtins:exec", "from hlotool import HloError; raise HloError('bad')")
        assert call("os:getpid") == first
        with pytest.raises(ChildError, match="crashed"):
            call("os:abort")
        assert call("os:getpid") != first


def test_printing_and_reading_do_not_disturb_the_reply(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('welcome', end='')")
    lines = []
    code = "[print('x' * 99) for _ in range(9999)] and __import__('sys').stdin.read()"
    options = {"environment": {"PYTHONPATH": str(tmp_path)}, "on_output": lines.append}
    assert run_in_child("builtins:eval", code, doing="testing", **options) == ""
    assert lines == ["x" * 99] * 9999


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_script_that_has_no_main_guard(tmp_path, ending):
    """The worker and its fork hold a FIFO open, so it ends when both have."""
    os.mkfifo(fifo := tmp_path / "alive")
    code = f"import os, time; f = open({str(fifo)!r}, 'wb', 0); os.fork() or f.write(b'!'); time.sleep(90)"
    (tmp_path / "script.py").write_text(
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from hlotool.xla.worker import run_in_child; run_in_child(exec, {code!r}, doing='waiting')"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "script.py"]
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as parent,
        fifo.open("rb", 0) as alive,
    ):
        assert alive.read(1) == b"!"
        parent.send_signal(ending)
        assert select.select([alive], [], [], 30)[0]
        assert alive.read() == b""
