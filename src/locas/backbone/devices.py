"""Chooses the device, and the fastest dtype that is safe on it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from locas.errors import LocasError

# float16 is left out: the gradients of activations underflow in it.
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# Formats of the frozen linear layers. All other weights keep the default dtype.
QUANTISED = INT8, NF4 = ("int8", "nf4")
SPREAD = "auto"  # the device name that shards a model over all GPUs
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose_device(wanted: str | torch.device | None) -> torch.device:
    if wanted in (None, SPREAD):
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(str(wanted))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise LocasError(f"{wanted!r} is not a device. Choose cpu, cuda, cuda:N or mps.")
    if device.type != "cpu" and (device.index or 0) >= _count(device.type):
        raise LocasError(f"The device {device} is not available here. Use --device cpu.")
    return device


def choose_dtype(wanted: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if wanted is None or dtype_name(wanted) in QUANTISED:
        return torch.bfloat16 if has_native_bfloat16(device) else torch.float32
    name = dtype_name(wanted)
    if name not in DTYPES:
        raise LocasError(f"The dtype must be {', '.join(DTYPES)}, {INT8} or {NF4}, not {name}.")
    return DTYPES[name]


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 works nearly everywhere, but is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return bool(torch.cpu._is_avx512_bf16_supported())


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    memory = psutil.virtual_memory()
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return max(0, min(memory.available, limit - psutil.Process().memory_info().rss))
    return memory.available


def synchronise(device: torch.device) -> None:
    """Wait for the device's queued work, so that a clock can be read."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Exclude cuDNN's attention kernel, which torch prefers on an H100.

    cuDNN builds a plan for each new shape, and each generated token has a new shape. torch's flags
    are shared by all threads, so a block that finds cuDNN excluded already restores nothing.
    """
    if not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    with sdpa_kernel(_SDPA_BACKENDS):
        yield


def _count(kind: str) -> int:
    return torch.cuda.device_count() if kind == "cuda" else torch.mps.device_count()
