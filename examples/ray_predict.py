"""Labels a folder of images on Ray: `python ray_predict.py MODEL IMAGES answers.parquet`.

It joins the cluster at RAY_ADDRESS, or else starts a Ray on this machine for the length of the job.
"""

import sys
from pathlib import Path

from fastflow import cluster

model, folder, out = sys.argv[1:]
paths = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
names = [str(path.relative_to(folder)) for path in paths]
failures = cluster.predict(model, names, paths, out)
print(*failures, f"{len(paths) - len(failures)} of {len(paths)} images answered in {out}", sep="\n")
