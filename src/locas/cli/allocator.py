"""Has glibc keep the memory of freed tensors, for the next ones."""

import os
import sys

# Each variable's `mallopt` parameter, and its bytes.
_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": (-3, 2**27), "MALLOC_TRIM_THRESHOLD_": (-1, 2**29)}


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
