"""`quantize`: calibrates a classifier's 8-bit form, and says how its answers moved."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from fastflow.audit.groups import Groups
from fastflow.common.files import Location
from fastflow.common.metrics import ratio
from fastflow.common.tensors import slices
from fastflow.engines import onnxruntime
from fastflow.engines.base import first_line
from fastflow.engines.onnxruntime.int8 import quantise
from fastflow.inference.batches import in_order
from fastflow.inference.job import Job
from fastflow.inference.labelled import GroupColumns, group_cells, group_columns, is_arrays, observe
from fastflow.inputs.datasets import LabelledImages
from fastflow.inputs.exports import Reader
from fastflow.inputs.images import read_batch
from fastflow.inputs.splits import Split
from fastflow.model.model import Model

RANGE_IMAGES = 128  # that set each activation's range; more would only add outliers to it
RANGE_BATCH = 4  # every activation of a batch is in memory at once


def quantize(
    model: Model,
    data: Any,
    *,
    label: str | Sequence[str] | None = None,
    groups: GroupColumns = (),
    file: str | None = None,
    root: Location | None = None,
    encoding: str | None = None,
    split: Split = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Calibrate `precision="int8"` on labelled images. The model keeps it, and saves it.

    Returns a row for all images and for each group: the accuracy in float32 and in int8, the
    change between them, the share of labels that stayed the same, and the share of images that
    were near a boundary and so ran again in a wider type.

    Args:
        data, label, groups, file, root, encoding: As for `evaluate`, with one data set of images.
        split: For data that has splits: by default val.
    """
    classifier = model.require_classifier()
    if any(not w.is_cpu or w.dtype is not torch.float32 for w in classifier.parameters()):
        raise ValueError('int8 is made from float32 on the CPU: use model.to("cpu", torch.float32)')
    where: dict[str, Any] = {"file": file, "root": root, "encoding": encoding, "split": split}
    reader = Reader(model.attributes, label, group_columns(groups), **where)
    source = reader.read(data)
    reader.refuse_unused()
    if is_arrays(source):
        raise ValueError("int8 is a form of the classifier, so quantize needs images")
    cells = group_cells(source, groups)

    def labels(precision: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        seen = observe(Job(model, precision=precision), source, progress=progress)
        seen.check_groups(cells)
        result = seen.result(Job(model))
        again = np.isin(np.arange(len(result)), seen.runner.rows if seen.runner else [])
        return result.labels.reshape(seen.labels.shape).numpy(), seen.labels.numpy(), again

    before, truth, _ = labels("float32")
    grouped = Groups(cells, len(truth), "")
    images = _spread(model, LabelledImages(source, model.attributes))
    shape = tuple(images.shape[1:])
    try:
        graph, _ = onnxruntime.trace(model, shape, general=True)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"this classifier has no int8 form: {first_line(error)}") from error
    batches = [model.prepare(part).float().numpy() for part in images.split(RANGE_BATCH)]
    model.keep_int8(quantise(graph, batches), shape)
    after, _, again = labels("int8")

    rows = []
    for i, attribute in enumerate(model.attributes):
        for grouping in dict.fromkeys([(), *grouped.groupings]):
            for name, strata in grouped.members(grouping):
                own = np.concatenate([grouped.strata[stratum] for stratum in strata])
                own = own[truth[own, i] >= 0]
                pairs = ((before, truth), (after, truth), (before, after))
                old, new, same = (ratio((a == b)[own, i].sum(), len(own)) for a, b in pairs)
                rerun = ratio(again[own].sum(), len(own))
                rows.append((attribute, name, len(own), old, new, new - old, same, rerun))
    header = ["attribute", "group", "images", "float32", "int8", "change", "unchanged", "rerun"]
    return pd.DataFrame(rows, columns=header)


def _spread(model: Model, data: LabelledImages) -> torch.Tensor:
    """Images from all over the data, which may be sorted by class or group."""
    if data.rows is None:
        batches, count = [], 0
        for pixels, _ in in_order(model, data):
            batches.append(pixels)
            if (count := count + len(pixels)) >= RANGE_IMAGES:
                break
        return torch.cat(batches)
    rows = data.epoch(0, 0)[:RANGE_IMAGES].tolist()
    parts = (data.take(rows[part])[0] for part in slices(len(rows), model.batch_size()))
    return torch.cat([read_batch(images, model.preprocess) for images in parts])
