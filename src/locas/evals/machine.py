"""The hardware and library versions that an eval ran on, its clock, and its peak RAM."""

import platform
import re
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

from locas.backbone.devices import synchronise


def hardware(device: torch.device, threads: int | None = None) -> str:
    """Name the GPU, or the CPU with its instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()
    if device.type == "mps":
        return f"{processor} (MPS)"
    threads = threads or torch.get_num_threads()
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {threads} threads"


def versions() -> dict[str, str]:
    wanted = {"locas", "torch", "transformers", "peft"}
    found = (next(iter(metadata.distributions(name=name)), None) for name in sorted(wanted))
    return {package.name: package.version for package in found if package is not None}


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has finished its queued work."""
    synchronise(device)
    return time.perf_counter()


def peak_ram_gb(pid: int | None = None) -> float | None:
    """The peak resident memory of this process, or on Linux of another.

    Linux's getrusage would count the parent's too.
    """
    if kilobytes := _proc_field(f"{pid or 'self'}/status", "VmHWM"):
        return int(kilobytes.split()[0]) * 1024 / 1e9
    if sys.platform == "darwin" and pid is None:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    return None


def _proc_field(file: str, field: str) -> str | None:
    path = Path("/proc") / file
    match = re.search(rf"^{field}\s*:\s*(.+)$", path.read_text(), re.M) if path.exists() else None
    return match[1] if match else None
