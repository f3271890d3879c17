"""Jobs on one local Ray, for test_cluster.py: `python -m tests.cluster_script FOLDER`."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import ray

import fastflow
from fastflow import cluster
from fastflow.local_ray import local_ray

root = Path(sys.argv[1])


class Fragile(cluster.Worker):
    """The first one to finish its second task is killed before it can hand that in."""

    def __init__(self, *args):
        super().__init__(*args)
        self.tasks = 0
        with (root / "loads").open("a") as file:
            print(os.getpid(), file=file)

    def __call__(self, task):
        found = super().__call__(task)
        self.tasks += 1
        if self.tasks == 2:
            with suppress(FileExistsError):
                (root / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return found


paths = sorted((root / "images").iterdir())
job = fastflow.load(root / "model"), [path.name for path in paths], paths
report = {}
with local_ray(cpus=2):
    try:
        cluster.predict(*job, root / "refused.csv", {"backend": "cuda"}, workers=1)
    except ValueError as error:
        report["refusal"] = str(error)

    # Leaving Ray and coming back by its address makes it somebody else's cluster.
    address = ray.get_runtime_context().gcs_address
    node, ray._private.worker._global_node = ray._private.worker._global_node, None
    ray.shutdown()
    cluster.Worker = Fragile
    options = {"precision": "float32"}
    try:
        report["failures"] = cluster.predict(*job, root / "out.csv", options, address=address)
    finally:
        ray._private.worker._global_node = node
(root / "report.json").write_text(json.dumps(report))
