"""Labels a folder of images on Ray: `python ray_predict.py MODEL IMAGES answers.parquet`.

It joins the cluster at RAY_ADDRESS, or else the Ray that `ray start --head` began on this machine.
"""

import sys

import fastflow

model, images, out = sys.argv[1:]
failures = fastflow.predict(fastflow.load(model), images, out, ray=True)
print(*failures, f"wrote {out}, with {len(failures)} unreadable images", sep="\n")
