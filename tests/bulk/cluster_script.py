"""Jobs on one local Ray, for test_cluster.py: `python -m tests.bulk.cluster_script FOLDER`."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import ray

import fastflow
from fastflow.bulk import cluster
from fastflow.bulk.local_ray import local_ray

root = Path(sys.argv[1])


class Fragile(cluster.Worker):
    """The first one to finish its second task is killed before it can hand that in."""

    def __init__(self, weights, device, *rest):
        super().__init__(weights, "cpu", *rest)  # the GPUs exist only in Ray's accounts
        self.tasks = 0
        with (root / "loads").open("a") as file:
            print(os.getpid(), device, *ray.get_gpu_ids(), file=file)

    def __call__(self, task):
        found = super().__call__(task)
        self.tasks += 1
        if self.tasks == 2:
            with suppress(FileExistsError):
                (root / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return found


model = fastflow.load(root / "model")
report = {}
with local_ray(cpus=2, gpus=2):
    os.chdir(root / "images")  # relative paths must hold on workers, which run elsewhere
    try:
        options = {"workers": 1, "ray": {"device": "cpu"}, "backend": "cuda"}
        fastflow.predict(model, ".", root / "refused.csv", **options)
    except ValueError as error:
        report["refusal"] = str(error)

    # Leaving Ray and coming back by its address makes it somebody else's cluster.
    address = ray.get_runtime_context().gcs_address
    node, ray._private.worker._global_node = ray._private.worker._global_node, None
    ray.shutdown()
    cluster.Worker = Fragile
    options = {"ray": {"address": address}, "precision": "float32"}
    try:
        report["failures"] = fastflow.predict(model, ".", root / "out.csv", **options)
    finally:
        ray._private.worker._global_node = node
(root / "report.json").write_text(json.dumps(report))
