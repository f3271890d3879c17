"""Runs a command beside a Ray that tries nothing beyond loopback, for tests and benchmarks."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

# A network with loopback alone, and a process tree that ends with the command. Under another
# name, the machine might ask a name server for its own address.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--uts"),
    *("--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && hostname localhost && "$@"', "sh"),
]
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system this makes a node's address loopback. Otherwise Ray finds
    # one by connecting a socket towards 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # or on a busy machine the workers starve
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}
# Not `ray start`, whose head reports that usage statistics are off. Finding a TPU would lead to
# Google's metadata service.
START = """
import os, subprocess, sys
import ray

home, cpus, gpus, *command = sys.argv[1:]
own = dict(os.environ)
os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
os.environ["HOME"] = home
resources = {"num_cpus": int(cpus), "num_gpus": int(gpus), "resources": {"TPU": 0}}
with ray.init("local", include_dashboard=False, log_to_driver=False, **resources):
    sys.exit(subprocess.call(command, env=own))
"""


def run_isolated(command, *, cpus, gpus=0, tracer=(), **options):
    """With `cpus=0` there is no Ray. The options are `subprocess.run`'s."""
    # Not pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory() as home:
        # Ray asks three clouds' metadata services where it is, even with usage statistics off and
        # no dashboard, unless it finds the file in which its cluster launcher would have said so.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        start = [sys.executable, "-c", START, home, str(cpus), str(gpus)] if cpus else []
        inherited = {k: v for k, v in os.environ.items() if not re.match("RAY_|CUDA_VISIBLE", k)}
        environment = inherited | ENVIRONMENT | {"RAY_TMPDIR": home}
        arguments = [*tracer, *ISOLATED, *start, *command]
        return subprocess.run(arguments, env=environment, check=False, **options)
