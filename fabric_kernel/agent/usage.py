"""The `usage` service: the machine's CPU, memory, disk and GPUs."""

from __future__ import annotations

import asyncio
import contextlib
import csv
import os
import shutil
import subprocess
import sys
import time
from typing import TYPE_CHECKING

from fabric_kernel.agent.chunks.memory import available_memory, memory_of
from fabric_kernel.common.requests import usage as usage_requests
from fabric_kernel.common.requests.usage import Gpu, Usage
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_SAMPLE_SECONDS = 0.1
_GPU_QUERY = ("--query-gpu=name,utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits")


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @usage_requests.measure.handler
    async def measure(self, channel: Channel) -> Usage:
        return await asyncio.to_thread(self._measure, self._agent.service("chunks").autosaver.pid)

    def _measure(self, kernel: int | None) -> Usage:
        disk = None
        with contextlib.suppress(OSError):  # The folder has been removed.
            disk = shutil.disk_usage(self._agent.layout.workspace)
        measure = _from_proc if sys.platform == "linux" else _from_psutil
        cpu_percent, memory_free, memory_total, kernel_memory = measure(kernel)
        return {
            "cpus": os.cpu_count(),
            "cpu_percent": cpu_percent,
            "memory_free": memory_free,
            "memory_total": memory_total,
            "kernel_memory": kernel_memory or None,
            "disk_free": disk and disk.free,
            "disk_total": disk and disk.total,
            "gpus": _gpus(self._agent.env),
        }


def _from_proc(kernel: int | None) -> tuple[int | None, int | None, int, int]:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return _cpu_percent(), available_memory(), total, memory_of(kernel)


def _from_psutil(kernel: int | None) -> tuple[int | None, int | None, int, int]:
    import psutil  # ipykernel needs it too.

    memory, used = psutil.virtual_memory(), 0
    with contextlib.suppress(psutil.Error):
        if kernel:
            # On Windows a virtual environment's Python only starts the real one.
            process = psutil.Process(kernel)
            used = max(each.memory_info().rss for each in (process, *process.children()))
    return round(psutil.cpu_percent(_SAMPLE_SECONDS)), memory.available, memory.total, used


def _cpu_percent() -> int | None:
    def ticks() -> tuple[int, int]:
        with open("/proc/stat") as file:
            counts = [int(word) for word in file.readline().split()[1:9]]
        return sum(counts), counts[3] + counts[4]  # All, and those spent idle or waiting for a disk.

    try:
        total_before, idle_before = ticks()
    except OSError:
        return None
    time.sleep(_SAMPLE_SECONDS)
    total, idle = ticks()
    return round(100 - 100 * (idle - idle_before) / (total - total_before)) if total > total_before else None


def _gpus(env: dict[str, str]) -> list[Gpu]:
    try:
        table = subprocess.run(
            ["nvidia-smi", *_GPU_QUERY], env=env, capture_output=True, text=True, timeout=5, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (row for row in csv.reader(table.splitlines(), skipinitialspace=True) if len(row) == 4)
    return [
        {
            "name": name,
            "percent": _number(percent),
            "memory_used": _number(used, 1 << 20),
            "memory_total": _number(total, 1 << 20),
        }
        for name, percent, used, total in rows
    ]


def _number(text: str, unit: int = 1) -> int | None:
    """`nvidia-smi` writes "[N/A]" for what a card does not measure."""
    return int(text) * unit if text.isdecimal() else None
