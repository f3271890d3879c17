"""A team of threads that cannot all be on a core gives way to one."""

import os
import subprocess
from pathlib import Path

PROGRAM = """
#include <unistd.h>
#include <cstdio>
#include "team.h"
int main() {
  fastflow::Team team;
  // The second thread is off its core for 50 ms in the first call, which earns the longest rest.
  for (int call = 0; call < 3; ++call) {
    team.run(2, [&](int thread, int threads) {
      if (thread == 0) std::printf("%d", threads);
      if (thread == 1 && call == 0) usleep(50000);
    });
    if (call == 1) usleep(2100000);
  }
}
"""


def test_a_team_rests_after_a_stall_and_then_tries_again(tmp_path):
    sources, program = Path(__file__).parents[2] / "csrc/cpu", tmp_path / "team"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fopenmp", f"-I{sources}", "-xc++", "-"]
    subprocess.run([*command, "-o", program], input=PROGRAM, text=True, check=True)
    assert subprocess.run([program], capture_output=True, check=True).stdout == b"212"
