"""Jobs on a running Ray, for test_cluster.py: `python -m tests.bulk.cluster_script FOLDER`."""

import json
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import ray

import fastflow
from fastflow.bulk import cluster

root = Path(sys.argv[1])


class Fragile(cluster.Worker):
    """The first one to finish its second task is killed before it can hand that in."""

    def __init__(self, model, device, *rest):
        super().__init__(model, "cpu", *rest)  # the GPUs exist only in Ray's accounts
        self.tasks = 0
        with (root / "loads").open("a") as file:
            print(os.getpid(), device, *ray.get_gpu_ids(), file=file)
        while len((root / "loads").read_text().splitlines()) < 2:  # or one might do the whole job
            time.sleep(0.05)

    def answer(self, names):
        found = super().answer(names)
        self.tasks += 1
        if self.tasks == 2:
            with suppress(FileExistsError):
                (root / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return found


def failure(**options):
    try:
        fastflow.predict(model, ".", root / "refused.csv", **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


model, report = fastflow.load(root / "model"), {}
os.chdir(root / "images")  # relative paths must hold on workers, which run elsewhere
with ray.init("auto"):
    address = ray.get_runtime_context().gcs_address
    report["refusal"] = failure(workers=1, ray={"device": "cpu"}, backend="cuda")
    with warnings.catch_warnings(record=True) as caught:
        report["no room"] = failure(ray={"threads": 3, "timeout": 1})
    report["warnings"] = [str(warning.message) for warning in caught]
    report["joined"] = {"by the user": ray.is_initialized()}

cluster.Worker = Fragile
# Only two of the three find room, and the third may take the killed one's place.
options = {"ray": {"address": address}, "workers": 3, "precision": "float32"}
report["failures"] = fastflow.predict(model, ".", root / "out.csv", **options)
report["joined"]["by the job"] = ray.is_initialized()
(root / "report.json").write_text(json.dumps(report))
