"""The metrics against Fairlearn, scikit-learn and their definitions, and their intervals."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from sklearn import metrics as sklearn

from fastflow import evaluate_predictions
from fastflow.audit import bootstrap
from fastflow.audit.groups import Groups
from fastflow.audit.section import Auditor, Evidence
from fastflow.audit.tally import Predictions
from fastflow.common.metrics import aurc, distinct_bins
from tests.predictions import predictions


def audit(table, groups=("race", "gender"), **options):
    return evaluate_predictions(table, label="gender", groups=groups, **{"resamples": 50} | options)


def by_definition(table):
    probs = table.filter(like="p_").to_numpy()
    classes = [f"c{i}" for i in range(probs.shape[1])]
    confidence, right = probs.max(axis=1), (table.gender == table.prediction).to_numpy()
    order = confidence.argsort()
    bins = pd.Series(confidence - right).groupby(
        pd.cut(confidence, np.linspace(0, 1, 16)), observed=True
    )
    return {
        "accuracy": sklearn.accuracy_score(table.gender, table.prediction),
        "nll": sklearn.log_loss(table.gender, probs, labels=classes),
        "brier": sklearn.brier_score_loss(table.gender, probs, labels=classes),
        "ece": bins.sum().abs().sum() / len(table),
        "ks": np.abs((confidence - right)[order].cumsum()).max() / len(table),
        "aurc": np.mean((~right[order[::-1]]).cumsum() / np.arange(1, len(table) + 1)),
    }


@pytest.mark.parametrize("classes", [2, 4])
def test_every_group_agrees_with_the_libraries(classes):
    table = predictions(1500, classes)
    report = audit(table)
    expected = by_definition(table)
    assert report.summary.iloc[0][list(expected)].to_dict() == pytest.approx(expected)
    assert list(report.summary.grouping) == ["race × gender", "race", "gender"]
    parts = {" × ".join(key): part for key, part in table.groupby(["race", "gender"])}
    parts |= dict(list(table.groupby("race"))) | dict(list(table.groupby("gender")))
    assert list(report.groups.group) == list(parts)
    for _, row in report.groups.iterrows():
        expected = by_definition(parts[row.group]) | {"images": len(parts[row.group])}
        assert row[list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("classes, positive", [(2, None), (2, "c0"), (4, None), (4, "c2")])
def test_the_papers_metrics_agree_with_fairlearn(classes, positive):
    table = predictions(1500, classes)
    summary = audit(table, positive=positive).summary
    frame = fairlearn.MetricFrame(
        metrics=sklearn.accuracy_score,
        y_true=table.gender,
        y_pred=table.prediction,
        sensitive_features=table[["race", "gender"]],
    )
    candidates = [positive or "c1"] if positive or classes == 2 else table.gender.unique()

    def worst(metric):
        pairs = [
            ((table.gender == c).astype(int), (table.prediction == c).astype(int))
            for c in candidates
        ]
        return max(metric(*pair, sensitive_features=table.race) for pair in pairs)

    expected = {
        "avg_group_accuracy": frame.by_group.mean(),
        "min_group_accuracy": frame.group_min(),
        "max_group_accuracy": frame.group_max(),
        "std": frame.by_group.std(ddof=0),
        "ser": frame.ratio(),
        "parity": worst(fairlearn.demographic_parity_difference),
        "eod": worst(fairlearn.equal_opportunity_difference),
    }
    assert summary.iloc[0][list(expected)].to_dict() == pytest.approx(expected)
    assert summary.iloc[2][["parity", "eod"]].isna().all()


def test_aurc_takes_ties_in_no_order():
    for right in ([True, False], [False, True]):
        count, _, total = distinct_bins(np.ones(2), np.array(right))
        assert aurc(count, total) == pytest.approx(0.5)


def test_curves_agree_with_a_report_on_the_accepted_rows():
    table = predictions(1000)
    report = audit(table, coverage=0.8)
    kept = table.loc[table.filter(like="p_").max(axis=1).nlargest(800).index]
    expected = audit(kept).summary.iloc[0][["accuracy", "std", "eod"]].to_dict()
    assert report.curves.set_index("rate").loc[0.8, list(expected)].to_dict() == pytest.approx(
        expected
    )
    shares = (
        kept.groupby(["race", "gender"]).size() / table.groupby(["race", "gender"]).size()
    ).tolist()
    assert report.coverage.query("rate == 0.8").coverage.tolist() == pytest.approx(shares)
    assert report.groups.coverage[:6].tolist() == pytest.approx(shares)
    assert report.summary.accepted_accuracy[0] == pytest.approx(expected["accuracy"])


@pytest.mark.parametrize("bins", [1000, 100])
def test_intervals_are_as_wide_as_a_plain_bootstrap_of_rows(monkeypatch, bins):
    monkeypatch.setattr(bootstrap, "STRATUM_BINS", bins)
    table = predictions(1200)
    row = audit(table, ["race"], resamples=1000).summary.iloc[0]
    resampled = (
        table.groupby("race").sample(frac=1, replace=True, random_state=i) for i in range(150)
    )
    spreads = pd.DataFrame(map(by_definition, resampled)).std()
    for metric, spread in spreads.drop(["ece", "ks"]).items():
        assert row[f"{metric}_high"] - row[f"{metric}_low"] == pytest.approx(
            3.92 * spread, rel=0.25
        )


def test_differences_are_paired():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=4000)
    worse = np.where(rng.random(4000) < 0.3, 1 - truth, truth)
    better = np.where(np.arange(4000) < 100, truth, worse)
    systems = {"head": Predictions(truth, better, 2), "classifier": Predictions(truth, worse, 2)}
    rows = (
        Auditor()
        .section(Evidence("d", "a", "xy", systems, Groups({}, 4000, "a")))
        .summary.set_index("system")
    )
    assert rows.accuracy_low["head"] < rows.accuracy_high["classifier"]
    gain = (better != worse).mean()
    low, high = rows.loc["head - classifier", ["accuracy_low", "accuracy_high"]]
    assert 0 < low < gain < high and high - low == pytest.approx(
        3.92 * (gain / 4000) ** 0.5, rel=0.2
    )


def test_rare_missing_and_one_sided_groups():
    table = predictions(600)
    table.loc[:2, ["race", "gender", "prediction"]] = "rare", "c0", "c0"
    table.loc[3:20, "race"] = None
    report = audit(table[["race", "gender", "prediction"]], ["race"], resamples=500)
    groups = report.groups.set_index("group")
    rare = groups.loc["rare"]
    assert groups.images["(missing)"] == 18 and np.isnan(rare.true_positive_rate)
    assert rare.accuracy == 1 and rare.accuracy_low < 0.5
    assert list(groups.index[groups.small]) == ["rare", "(missing)"]
    assert report.summary.max_group_accuracy[0] == groups.accuracy[~groups.small].max() < 1
    assert "2 groups of under 30 images" in str(report) and "Too small to" in report.to_html()
    everyone = audit(table[["race", "gender", "prediction"]], ["race"], min_images=1).summary
    assert everyone.max_group_accuracy[0] == 1 and everyone.max_group_accuracy_low[0] < 0.95


def test_rates_by_class_agree_with_scikit_learn():
    table = predictions(900, 3)
    rows = audit(table).by_class.query("group == 'r1'")
    own = table[table.race == "r1"]
    precision, recall, _, count = sklearn.precision_recall_fscore_support(
        own.gender, own.prediction
    )
    negatives = sklearn.multilabel_confusion_matrix(own.gender, own.prediction)[:, 0]
    expected = [precision, recall, count / len(own), negatives[:, 1] / negatives.sum(axis=1)]
    found = rows[["precision", "true_positive_rate", "base_rate", "false_positive_rate"]]
    np.testing.assert_allclose(found.T, expected)


def test_one_number_has_one_interval():
    report = audit(predictions(3000), ["race"])
    summary, groups = report.summary.iloc[0], report.groups.sort_values("accuracy")
    for end in ("", "_low", "_high"):
        assert summary[f"min_group_accuracy{end}"] == groups[f"accuracy{end}"].iloc[0]
        assert summary[f"max_group_accuracy{end}"] == groups[f"accuracy{end}"].iloc[-1]
        recall = report.by_class[report.by_class["class"] == "c1"][f"true_positive_rate{end}"]
        assert [*recall] == [
            own[f"true_positive_rate{end}"] for own in (summary, *report.groups.iloc)
        ]
