"""What each part of the head adds to a classifier, beside plain logistic regression."""

import copy
from dataclasses import replace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import fastflow
from fastflow.backends.qualify import silence
from fastflow.training.design import all_rows, inputs
from fastflow.training.head_trainer import train_head
from fastflow.training.validation import Validation

STEPS = ("classifier", "UNet alone", "logistic regression", "reader", "reader and UNet")
INVERSE_PENALTIES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


def climb(model, train, val, test, settings) -> dict[str, dict]:
    """Each step's test probabilities of the second classes, from one cache of features and taps."""
    plain = copy.deepcopy(model)
    plain.taps = None
    alone = train_head(plain, train, val, settings, warn=False)
    report = train_head(model, train, val, settings, warn=False)
    without = copy.deepcopy(model)
    silence(without.head)
    taps = model.head.reader_taps or test.taps
    found = {
        "classifier": {
            "probs": model.head.log_prior(test.logits[0].to(model.device)).exp()[:, 1::2]
        },
        "UNet alone": _measure(plain, test) | {"kept": alone.unet},
        "logistic regression": {"probs": logistic_regression(train, val, test, taps)},
        "reader": _measure(without, test) | {"kept": bool(report.reader), "reads": report.reader},
        "reader and UNet": _measure(model, test) | {"kept": report.unet},
    }
    assert tuple(found) == STEPS
    return found


@torch.no_grad()
def _measure(model, test) -> dict:
    """The loss along the path also scores how the attributes go together."""
    head, features = model.head, inputs(test, model.head.reader_taps, all_rows(test))
    options = {"solver": "euler", "steps": 1, "keep_draws": False}
    probs = fastflow.sample_features(model, features, test.logits[0], **options).probs
    anchor = head.reader(features, test.logits[0]).cpu() if head.reader else test.logits[0]
    path = Validation(head, replace(test, logits=anchor[None]), 0).loss(head)
    return {"probs": probs[:, 1::2], "path": path}


def logistic_regression(train, val, test, taps) -> torch.Tensor:
    """scikit-learn's, on the standardised features and taps of each image as it is."""
    x, x_val, x_test = (inputs(s, taps, all_rows(s, 1)).numpy() for s in (train, val, test))
    scaler = StandardScaler(copy=False).fit(x)
    x, x_val, x_test = map(scaler.transform, (x, x_val, x_test))

    def tuned(attribute):
        """The penalty falls for as long as `val` gains."""
        peer, best = LogisticRegression(tol=1e-3, max_iter=200, warm_start=True), (np.inf, None)
        for c in INVERSE_PENALTIES:
            peer.set_params(C=c).fit(x, train.labels[:, attribute])
            loss = log_loss(val.labels[:, attribute], peer.predict_proba(x_val))
            if loss > best[0]:
                break
            best = loss, peer.predict_proba(x_test)[:, 1]
        return best[1]

    return torch.from_numpy(np.stack(list(map(tuned, range(train.labels.shape[1]))), axis=1))
