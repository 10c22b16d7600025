import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

PROGRAM = """
import resource
from locas.cli.allocator import keep_freed_memory

keep_freed_memory()
bytearray(2**26)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(2**26)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def page_faults(**variables):
    """Those of a large block that takes the place of a freed one."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    return int(subprocess.check_output([sys.executable, "-c", PROGRAM], env=others | variables))


def test_a_freed_block_is_used_again():
    assert page_faults() < 16


def test_the_users_own_setting_is_left_alone():
    assert page_faults(MALLOC_MMAP_THRESHOLD_="131072") >= 32
