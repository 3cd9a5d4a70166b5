"""These tests use a made-up environment and a made-up JAX: the real libtpu is never left unguarded."""

import os
import sys
from types import SimpleNamespace

import pytest

from hlotool import HloError
from hlotool.xla import environment


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A machine with libtpu, an empty environment, JAX imported, and no PCI devices yet."""
    config = SimpleNamespace(jax_platforms=None)
    config.update = lambda name, value: setattr(config, name, value)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(config=config))
    monkeypatch.setattr(environment, "has_libtpu", lambda: True)
    monkeypatch.setattr(environment, "_PCI_DEVICES", tmp_path)

    def attach(pci_class):
        (tmp_path / pci_class).mkdir()
        (tmp_path / pci_class / "vendor").write_text("0x1ae0\n")
        (tmp_path / pci_class / "class").write_text(f"{pci_class}\n")

    return SimpleNamespace(config=config, attach=attach)


def test_a_cloud_machine_without_a_tpu_is_protected_after_jax_was_imported(host):
    host.attach("0x020000")  # a network card
    environment.protect_process()
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
    assert host.config.jax_platforms == "cpu"


def test_a_platform_that_the_user_chose_is_kept(host):
    host.config.jax_platforms = "cuda"
    environment.protect_process()
    assert host.config.jax_platforms == "cuda"


def test_a_real_tpu_keeps_its_settings(host):
    host.attach("0xff0000")
    environment.protect_process()
    assert not {"TPU_SKIP_MDS_QUERY", "JAX_PLATFORMS", "TPU_WORKER_ID"} & os.environ.keys()
    assert host.config.jax_platforms is None


def test_a_child_stays_off_the_tpu_and_the_network_but_keeps_compiler_flags(host):
    os.environ.update(JAX_PLATFORMS="tpu", TPU_SKIP_MDS_QUERY="0", LIBTPU_INIT_ARGS="--xla_flag=1")
    child = environment.child_environment(4)
    assert (child["JAX_PLATFORMS"], child["TPU_SKIP_MDS_QUERY"]) == ("cpu", "1")
    assert child["LIBTPU_INIT_ARGS"] == "--xla_flag=1"
    assert os.environ["JAX_PLATFORMS"] == "tpu"


def test_missing_libtpu_gets_the_install_command(monkeypatch):
    monkeypatch.setattr(environment, "has_libtpu", lambda: False)
    with pytest.raises(HloError, match=r"pip install 'jax\[tpu\]'"):
        environment.require_libtpu("the compiled stage")
