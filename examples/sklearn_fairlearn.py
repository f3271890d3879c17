"""Measure `FlowClassifier` by group with Fairlearn, and close the gap in two ways."""

import numpy as np
from fairlearn.metrics import MetricFrame, selection_rate
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import DemographicParity, ExponentiatedGradient

from fastflow import FlowClassifier

generator = np.random.default_rng(0)
group = generator.integers(2, size=600)
X = np.c_[generator.normal(size=(600, 2)) + group[:, None], group]
y = (X[:, :2].sum(axis=1) + generator.normal(size=600) > 1).astype(int)
train, test, groups = slice(300), slice(300, None), {"sensitive_features": group[300:]}

flow = FlowClassifier(max_iter=5, n=8).fit(X[train], y[train])  # so few for a quick example
thresholds = ThresholdOptimizer(estimator=flow, prefit=True, predict_method="predict_proba")
reduction = ExponentiatedGradient(flow, DemographicParity(), max_iter=5)
for mitigation in (thresholds, reduction):
    mitigation.fit(X[train], y[train], sensitive_features=group[train])

predictions = {
    "plain": flow.predict(X[test]),
    "thresholds": thresholds.predict(X[test], **groups, random_state=0),
    "reduction": reduction.predict(X[test], random_state=0),
}
gaps = {
    name: MetricFrame(metrics=selection_rate, y_true=y[test], y_pred=found, **groups).difference()
    for name, found in predictions.items()
}
print("gap in selection rate:", {name: f"{gap:.2f}" for name, gap in gaps.items()})
