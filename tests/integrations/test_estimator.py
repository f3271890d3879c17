"""`FlowClassifier`. tests/integrations/test_examples.py runs it with Fairlearn and MAPIE."""

import numpy as np
import pytest
from sklearn.datasets import make_circles
from sklearn.utils.estimator_checks import check_estimator

from fastflow import FlowClassifier


def test_it_passes_scikit_learns_checks():
    results = check_estimator(FlowClassifier(max_iter=1, n=4), on_skip=None)
    passed = {result["check_name"] for result in results if result["status"] == "passed"}
    assert "check_sample_weight_equivalence_on_dense_data" in passed


def test_the_head_learns_what_a_line_cannot():
    X, y = make_circles(600, noise=0.08, factor=0.4, random_state=0)
    names = np.array(["outer", "inner"])[y]
    fitted = FlowClassifier(max_iter=200).fit(X[:400], names[:400])
    assert "MLP" in fitted.report_.reader and fitted.score(X[400:], names[400:]) > 0.95
    result = fitted.sample(X[400:410], 20, solver="heun")
    assert fitted.classes_[result.votes.argmax(dim=1)].tolist() == names[400:410].tolist()


def test_weights_reach_the_probe_the_temperature_and_the_head():
    generator = np.random.default_rng(0)
    X, y = generator.normal(size=(600, 1)), np.arange(600) % 2
    fitted = FlowClassifier(max_iter=100, n=8).fit(X, y, sample_weight=1 + 3 * y)
    assert fitted.predict_proba(X)[:, 1].mean() == pytest.approx(0.8, abs=0.04)
    # A head that ignored the weights would move towards 0.5, and lose to the untrained one.
    assert fitted.report_.losses[100] < 1.05 * fitted.report_.losses[0]


@pytest.mark.parametrize("weights", [[1, 1, 1], [1, 1, 1, -1], [1, 1, 1, np.nan], 0])
def test_bad_weights_are_named(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        FlowClassifier().fit([[0], [1], [2], [3]], [0, 1, 0, 1], weights)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"method": "gan"}, "unknown method"),
        ({"n": 0}, "n must be"),
        ({"max_iter": 0}, "must be a positive"),
        ({"validation_fraction": 1}, "between 0 and 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        FlowClassifier(**options).fit([[0], [1], [2], [3]], [0, 1, 0, 1])
