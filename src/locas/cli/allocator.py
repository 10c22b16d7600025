"""Has the memory of freed tensors be used again for the next ones."""

import os
import sys

# Each variable's `mallopt` parameter, and its bytes.
_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": (-3, 2**27), "MALLOC_TRIM_THRESHOLD_": (-1, 2**29)}
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")  # the second is torch's
_KERNELS = 64


def keep_freed_memory() -> None:
    """Left alone, it hands large blocks back to the kernel, and each new tensor faults its pages in
    again. This is for the whole process and its children, so the library never calls it."""
    if sys.platform != "linux" or _SETTINGS.keys() & os.environ.keys():
        return
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for variable, (parameter, size) in _SETTINGS.items():
            mallopt(parameter, size)
            os.environ[variable] = str(size)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each of the last 1,024 shapes. Each step of study has new ones,
    whose small blocks split up the freed large ones until the heap is gigabytes of holes."""
    for variable in _KERNEL_CACHES:
        os.environ.setdefault(variable, str(_KERNELS))
