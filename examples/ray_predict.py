"""Labels a folder of images on Ray: `python ray_predict.py MODEL IMAGES answers.parquet`.

It joins the cluster at RAY_ADDRESS, or else starts a Ray on this machine for the length of the job.
"""

import sys

import fastflow

model, images, out = sys.argv[1:]
failures = fastflow.predict(fastflow.load(model), images, out, ray=True)
print(*failures, f"wrote {out}, with {len(failures)} unreadable images", sep="\n")
