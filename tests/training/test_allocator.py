import platform
import subprocess
import sys

import pytest

STEPS = """
import resource, numpy as np
from mlrun.training.allocator import keep_freed_memory
keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [np.ones(2**17) for _ in range(100)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_steps_100_mb_are_not_faulted_in_again():
    assert int(subprocess.check_output([sys.executable, "-c", STEPS])) < 1000  # of 25,600 pages
