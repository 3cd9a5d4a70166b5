"""Runs in the child that partitions. It imports jaxlib alone, since JAX takes longer than the work."""

from __future__ import annotations

from typing import Any

from jaxlib import xla_client


def compile_for_cpu(stablehlo: bytes, settings: Any) -> None:
    client = xla_client.make_cpu_client(num_devices=1)
    devices = xla_client.DeviceList(tuple(client.devices() * settings.num_partitions))
    client.compile_and_load(stablehlo, devices, settings)
