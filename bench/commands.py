"""Time and memory of one run of the command line."""

import os
import subprocess
import sys
import time

# A child's ru_maxrss starts from its parent's. Linux's VmHWM does not.
SCRIPT = """
import sys
from fastflow.cli.main import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def measure(*arguments):
    start, before = time.perf_counter(), sum(os.times()[2:4])
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *map(str, arguments)])
    wall, used = time.perf_counter() - start, sum(os.times()[2:4]) - before
    return f"{wall:.1f} s ({used:.1f} s CPU), {int(output.split()[-1]) * 1024 / 1e9:.2f} GB"
