"""FairCal and its baselines against the libraries, their definitions and the paper's claims."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from bs4 import BeautifulSoup
from sklearn import metrics as sklearn
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.isotonic import IsotonicRegression
from sklearn.preprocessing import normalize

import fastflow
from fastflow import faircal
from fastflow.backends import cpu
from fastflow.faircal import FSN, GST, Baseline, FairCal, Oracle, base, make_pairs, native, vectors
from fastflow.faircal.report import VerificationReport
from fastflow.faircal.tally import FOLDS, Grid, Sample
from tests.faircal.faces import faces
from tests.faircal.peer import Peer, converge

FIXTURES = Path(__file__).parents[1] / "fixtures/faircal"
E, PAIRS, SAME, GROUPS, FOLD = faces(400, 4, 32, 6000)
KINDS = {
    "beta": FairCal(8),
    "published": FairCal(8, strength=0),
    "isotonic": FairCal(8, calibration="isotonic"),
    "binning": FairCal(8, calibration="binning", strength=0),
    "baseline": Baseline(),
    "oracle": Oracle(),
    "fsn": FSN(8),
    "gst": GST(fpr=0.01),
}


def cosines(pairs=PAIRS):
    unit = normalize(E.astype(float))
    return (unit[pairs[:, 0]] * unit[pairs[:, 1]]).sum(axis=1)


def match(calibrator, embeddings=E, pairs=PAIRS):
    return calibrator.predict_proba(embeddings, pairs, GROUPS)[:, 1]


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    return clone(KINDS[request.param]).fit(E, PAIRS, SAME, GROUPS)


@pytest.mark.parametrize("clusters", [1, 8])
def test_the_published_form_agrees_with_kmeans_and_betacal(clusters):
    peer = converge(Peer(clusters), E, PAIRS, SAME)
    ours = fastflow.FairCal(clusters, strength=0).fit(E, PAIRS, SAME)
    np.testing.assert_allclose(ours.cluster_centers_, peer.means.cluster_centers_, atol=1e-5)
    np.testing.assert_allclose(match(ours), peer.predict_proba(E, PAIRS), atol=2e-4)


def test_isotonic_and_binning_follow_their_definitions():
    scores = cosines()
    exact = IsotonicRegression().fit_transform(scores, SAME)
    assert np.abs(match(Baseline(calibration="isotonic").fit(E, PAIRS, SAME)) - exact).mean() < 0.01
    bins = scores.argsort().argsort() * 5 // len(scores)
    exact = (np.bincount(bins, SAME) / np.bincount(bins))[bins]
    found = match(Baseline(calibration="binning", bins=5).fit(E, PAIRS, SAME))
    assert np.median(np.abs(found - exact)) < 0.01


def test_group_thresholds_move_onto_the_global_one():
    scores, group = cosines(), GROUPS[PAIRS[:, 0]]
    limits = [np.quantile(scores[~SAME & (group == g)], 0.99, method="lower") for g in range(4)]
    found = GST(fpr=0.01).fit(E, PAIRS, SAME, GROUPS)
    overall = np.quantile(scores[~SAME], 0.99, method="lower")
    np.testing.assert_allclose(found.maps_.offsets, np.array(limits) - overall, atol=1e-6)
    assert np.diff(match(found)[(scores - np.array(limits)[group]).argsort()]).min() > -1e-5


def test_it_makes_biased_embeddings_fair():
    data = faces(3000, 3, 64, 15_000, folds=3)
    options = {"groups": data.groups, "folds": data.folds, "methods": ["baseline", "faircal"]}
    before, after = (row for _, row in faircal.evaluate(*data[:3], **options).summary.iterrows())
    assert after["ks_mean"] < before["ks_mean"] / 4 and after["auroc"] > before["auroc"]
    assert after["fpr@1%_std"] < before["fpr@1%_std"] / 2


def test_it_does_no_harm_where_there_is_no_bias():
    embeddings, pairs, same, _, folds = faces(1500, 2, 32, 1500, packing=[0], folds=3)
    methods = {"baseline": Baseline(), "auto": FairCal(), "published": FairCal(strength=0)}
    report = faircal.evaluate(embeddings, pairs, same, folds=folds, methods=methods)
    plain, auto, published = report.summary["auroc"]
    assert auto > plain - 0.0005 > published


def test_a_fold_is_fitted_without_its_identities():
    rng = np.random.default_rng(0)
    sides, folds = rng.integers(3, size=(2, 500)), rng.integers(FOLDS, size=(2, 500))
    same = rng.random(500) < 0.5
    folds[1, same] = folds[0, same]
    counts = Grid(Sample(rng.uniform(-1, 1, 500), same, sides, folds, 3, False)).by_fold()
    for fold in range(FOLDS):
        weights = (folds != fold).all(axis=0) * np.where(folds[0] == folds[1], 1, 4 / 3)
        expected = sum(np.bincount(2 * side + same, weights) for side in sides)
        np.testing.assert_allclose(counts[fold].sum(axis=-1).ravel(), expected)


def test_a_threshold_holds_on_new_people_where_an_in_sample_one_does_not():
    embeddings, pairs, same, _, folds = faces(6000, 2, 32, 40_000, folds=2)
    seen, new = (folds == 1) & (same | (np.arange(len(same)) % 4 == 0)), pairs[(folds == 2) & ~same]
    found = FSN(fpr=0.01).fit(embeddings, pairs[seen], same[seen])
    assert found.predict(embeddings, new).mean() < 0.01
    found.set_threshold(0.01, embeddings, pairs[seen], same[seen])
    assert found.predict(embeddings, new).mean() > 0.011
    found = FairCal(fpr=0.01).fit(embeddings, pairs[seen], same[seen])
    assert 0.007 < found.predict(embeddings, new).mean() < 0.013


def test_a_threshold_on_given_pairs_is_exact():
    found = Baseline(fpr=0.01).fit(E, PAIRS, SAME)
    assert found.predict(E, PAIRS[~SAME]).sum() == 60
    assert found.set_threshold(0.05, E, PAIRS, SAME).predict(E, PAIRS[~SAME]).sum() == 300
    with pytest.raises(ValueError, match="needs at least 10,000 impostor pairs"):
        found.set_threshold(1e-4)


@pytest.mark.parametrize("calibration", ["beta", "isotonic", "binning"])
@pytest.mark.parametrize("strength", [0, "auto"])
@pytest.mark.parametrize("labels", ["true", "reversed", "separable", "copies"])
def test_hard_clusters_give_maps_that_never_decrease(calibration, strength, labels):
    rows = np.random.default_rng(0).permutation(len(PAIRS))[:150]
    same = {"reversed": ~SAME, "separable": cosines() > 0.4}.get(labels, SAME)[rows]
    embeddings = E[np.arange(len(E)) % 3] if labels == "copies" else E
    found = FairCal(60, calibration=calibration, strength=strength)
    found.fit(embeddings, PAIRS[rows], same)
    clusters = torch.arange(len(found.cluster_centers_))[:, None]
    curves = found.maps_(torch.linspace(-1, 1, 401)[None], clusters, clusters.flip(0))
    assert curves.diff().min() > -1e-15 and 0 <= curves.min() <= curves.max() <= 1


@pytest.mark.parametrize("method", [FairCal(), FairCal(strength=0), FSN(), FairCal(1)], ids=repr)
@pytest.mark.parametrize("chained", [True, False])
@pytest.mark.parametrize(
    "photos",
    [[2, 2], [2] * 30, [40] * 3, [20] * 60, [600] + [2] * 300, [50] + [1] * 500],
    ids=lambda photos: f"{len(photos)} people",
)
def test_no_stored_centre_is_a_persons_template(method, chained, photos, tmp_path):
    rng, who = np.random.default_rng(0), np.repeat(np.arange(len(photos)), photos)
    people = rng.normal(size=(len(photos), 128))
    embeddings = people[who] + 0.4 * rng.normal(size=(len(who), 128))
    pairs, same, _ = make_pairs(who, impostors=3000)
    if not chained:  # no chain of matches joins more than two photos
        pairs = np.vstack([np.arange(len(who)).reshape(-1, 2), pairs[~same]])
        same = np.equal(*who[pairs].T)
    clone(method).fit(embeddings, pairs, same).save(tmp_path / "c")
    centres = faircal.load(tmp_path / "c").cluster_centers_
    assert (normalize(np.vstack([people, embeddings])) @ normalize(centres).T).max() < 0.8


def test_a_series_is_matched_by_its_index():
    embeddings, pairs = pd.DataFrame(E), pd.DataFrame(PAIRS)
    same, groups = (pd.Series(own).sample(frac=1, random_state=0) for own in (SAME, GROUPS))
    found = Oracle().fit(embeddings, pairs, same, groups)
    expected = Oracle().fit(E, PAIRS, SAME, GROUPS)
    np.testing.assert_allclose(
        found.predict_proba(embeddings, pairs, groups)[:, 1], match(expected)
    )
    assert found.set_threshold(0.05, embeddings, pairs, same, groups).threshold_ == pytest.approx(
        expected.set_threshold(0.05, E, PAIRS, SAME, GROUPS).threshold_
    )
    np.testing.assert_allclose(
        found.score_gallery(embeddings[:9], embeddings, (groups, groups)),
        expected.score_gallery(E[:9], E, (GROUPS[:9], GROUPS)),
        atol=1e-6,
    )


def test_many_people_keep_their_clusters():
    assert len(FairCal().fit(*faces(3000, 3, 64, 15_000)[:3]).cluster_centers_) > 95


def test_two_pairs_are_enough():
    found = FairCal().fit([[1, 0], [2, 0.1], [0, 1]], [[0, 1], [0, 2]], [1, 0])
    assert found.predict(np.eye(2), [[0, 0], [0, 1]] * 3).tolist() == [True, False] * 3


def test_scikit_learns_conventions(fitted):
    again = clone(fitted)
    assert again.get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        again.predict(E, PAIRS)
    found = again.fit(E, PAIRS, SAME, GROUPS).predict_proba(E, PAIRS, GROUPS)
    np.testing.assert_allclose(found, np.stack([1 - match(fitted), match(fitted)], 1), atol=1e-12)
    np.testing.assert_allclose(match(fitted, pairs=PAIRS[:, ::-1]), match(fitted), atol=1e-5)
    assert fitted.predict_proba(E, PAIRS[:0], GROUPS).shape == (0, 2)


def test_precision_length_and_tensors_change_nothing():
    half = E.astype(np.float16)
    expected = match(FairCal(8).fit(half.astype(np.float32), PAIRS, SAME), half)
    scaled = half * 2.0 ** np.random.default_rng(0).integers(-9, 9, (len(E), 1))
    frozen = np.asfortranarray(half)
    frozen.flags.writeable = False
    for given in (frozen, scaled, torch.tensor(half, requires_grad=True)):
        with torch.autocast("cpu"):
            found = FairCal(8).fit(given, torch.tensor(PAIRS).int(), torch.tensor(SAME).float())
            np.testing.assert_allclose(match(found, given), expected, atol=1e-9)


def test_torch_alone_gives_the_same(fitted, monkeypatch):
    monkeypatch.setattr(native, "PAIRS", 1000)
    monkeypatch.setattr(vectors, "BLOCK", 100)
    expected = match(fitted, pairs=PAIRS[::3])
    monkeypatch.setattr(vectors, "BLOCK", 5000)
    monkeypatch.setattr(cpu, "UNAVAILABLE", "there was no compiler")
    np.testing.assert_allclose(match(fitted, pairs=PAIRS[::3]), expected, atol=2e-5)
    np.testing.assert_allclose(
        match(clone(fitted).fit(E, PAIRS, SAME, GROUPS))[::3], expected, atol=1e-3
    )


def test_a_probability_ignores_the_other_pairs():
    found, order = FairCal(8).fit(E, PAIRS, SAME), np.random.default_rng(0).permutation(len(PAIRS))
    for rows in (order, order[:1], order[:77]):
        assert np.array_equal(match(found, pairs=PAIRS[rows, ::-1]), match(found)[rows])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gallery_agrees_with_listed_pairs(fitted, device, monkeypatch):
    monkeypatch.setattr(base, "GALLERY_COLUMNS", 16)
    monkeypatch.setattr(base, "CHUNK", 40)
    pairs = np.indices((23, 50)).reshape(2, -1).T + np.array([0, 10])
    expected = match(fitted, pairs=pairs).reshape(23, 50)
    moved = torch.tensor(E, device=device)
    sides = moved[:23], moved[10:60], (GROUPS[:23], GROUPS[10:60])
    np.testing.assert_allclose(match(fitted, moved, pairs), expected.ravel(), atol=1e-4)
    np.testing.assert_allclose(fitted.score_gallery(*sides), expected, atol=1e-4)
    rows, best = fitted.best_matches(*sides, top=20)
    np.testing.assert_allclose(best, -np.sort(-expected)[:, :20], atol=1e-4)
    np.testing.assert_allclose(best, np.take_along_axis(expected, rows, 1), atol=1e-4)


def spoilt(value):
    return np.where(np.arange(len(E))[:, None] == 7, value, E)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda c: c.fit(spoilt(0), PAIRS, SAME), "row 7 of the embeddings is zero"),
        (lambda c: c.predict(spoilt(np.nan), [[7, 9]]), "row 7 of the embeddings holds NaN"),
        (lambda c: c.predict(E[:, :9], PAIRS), "width 9, .* width 32"),
        (lambda c: c.predict(E, [[0, -1]]), r"pair 0 is \[0, -1\]"),
        (lambda c: c.predict(E, PAIRS.T), r"shape \[pairs, 2\]"),
        (lambda c: c.fit(E, PAIRS, 2 * SAME - 1), "not -1"),
        (lambda c: c.fit(E, PAIRS[SAME], SAME[SAME]), "needs both"),
        (lambda c: FairCal(10**6).fit(E, PAIRS, SAME), "the limit is 2,000"),
        (lambda c: FairCal(strength=-1).fit(E, PAIRS, SAME), "strength must"),
        (lambda c: FairCal(bins=5).fit(E, PAIRS, SAME), "bins has no effect"),
        (lambda c: FairCal(1, strength=3).fit(E, PAIRS, SAME), "strength has no effect"),
        (lambda c: c.set_threshold(0.1, groups=GROUPS), "groups has no effect"),
        (lambda c: Oracle().fit(E, PAIRS, SAME), "Oracle needs groups"),
        (lambda c: GST().fit(E, PAIRS, SAME, GROUPS).predict(E, PAIRS, GROUPS + 1), "no group '4'"),
        (lambda c: c.score_gallery(*[np.broadcast_to(E[0], (10**6, 32))] * 2), "use best_matches"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Baseline().fit(E, PAIRS, SAME))


def test_a_vector_that_no_pair_uses_may_be_nan():
    rows = (PAIRS != 7).all(axis=1)
    first, second = (FairCal(8).fit(own, PAIRS[rows], SAME[rows]) for own in (E, spoilt(np.nan)))
    assert np.array_equal(match(first), match(second))


def test_pairs_from_identities():
    people = np.array([*"ab" * 3, *"cd" * 2, *"e" * 40, "f"])
    pairs, same, _ = make_pairs(people)
    assert np.array_equal(same, np.equal(*people[pairs].T)) and same.sum() == 3 + 3 + 1 + 1 + 300
    assert len({frozenset(pair) for pair in pairs.tolist()}) == len(pairs)
    assert (~same).sum() == (people[:, None] != people).sum() // 2
    pairs, same, folds = make_pairs(people, folds=3, impostors=20)
    assert (~same).sum() == 20 and set(folds) == {1, 2, 3}
    assert len({*zip(people[pairs].ravel(), folds.repeat(2), strict=True)}) <= 6


def test_metrics_agree_with_their_definitions():
    rng = np.random.default_rng(0)
    group, same = rng.integers(4, size=9000), rng.random(9000) < 0.3
    p = 1 / (1 + np.exp(2 - 3 * same - 0.3 * group - rng.normal(size=9000)))
    names = ["a", "b", "c", "(mixed)"]
    report = VerificationReport({"m": p}, same, group, names, group * 0, ["all"], [])
    summary, (fpr, tpr, _) = report.summary.iloc[0], sklearn.roc_curve(same, p)
    assert summary["auroc"] == pytest.approx(sklearn.roc_auc_score(same, p))
    assert summary["tpr@0.1%"] == pytest.approx(tpr[fpr <= 0.001].max())
    limit = np.sort(p[~same])[-1 - (~same).sum() // 100]
    for i, row in report.groups.iterrows():
        own, y = p[group == i], same[group == i]
        gaps = [(own - y)[(own > b / 15) & (own <= (b + 1) / 15)].sum() for b in range(15)]
        expected = {
            "ks": np.abs((own - y)[own.argsort()].cumsum()).max() / len(y),
            "ece": np.abs(gaps).sum() / len(y),
            "brier": sklearn.brier_score_loss(y, own),
            "fpr@1%": (own[~y] > limit).mean(),
            "fnr@1%": (own[y] <= limit).mean(),
        }
        assert row[list(expected)].to_dict() == pytest.approx(expected)
    rates = report.groups["fpr@1%"][:3].to_numpy()
    gaps = np.abs(rates - rates.mean())
    found = summary[[f"fpr@1%_{k}" for k in ("mean", "mean_deviation", "max_deviation", "std")]]
    assert list(found) == pytest.approx([rates.mean(), gaps.mean(), gaps.max(), rates.std()])


def test_each_fold_is_scored_by_a_fit_to_the_others():
    report = faircal.evaluate(E, PAIRS, SAME, folds=FOLD, methods={"own": FairCal(8)})
    found = match(FairCal(8).fit(E, PAIRS[FOLD != 2], SAME[FOLD != 2]), pairs=PAIRS[FOLD == 2])
    assert report.folds["brier"][1] == pytest.approx(np.square(found - SAME[FOLD == 2]).mean())
    assert "dealt into 5" in str(faircal.evaluate(E, PAIRS, SAME, methods=["baseline"]))


def test_the_page_keeps_text_as_text_and_says_undefined(tmp_path):
    names = np.array(["<script>x</script>", "$\\frac{$", "=1+1", ""])[GROUPS]
    rows = SAME | (GROUPS[PAIRS[:, 0]] != 2)
    options = {"groups": names, "folds": FOLD[rows], "methods": ["baseline", "oracle"]}
    report = faircal.evaluate(E, PAIRS[rows], SAME[rows], **options)
    report.save(tmp_path)
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert not page.find("script") and len(page.find_all("img")) == 2
    assert {*filter(None, names), "(missing)"} <= {cell.text for cell in page.find_all("th")}
    saved = json.loads((tmp_path / "report.json").read_text())["groups"]
    assert [row["fpr@1%"] for row in saved if row["group"] == "=1+1"] == [None, None]
    assert "undefined" in page.text


def test_save_and_load(fitted, tmp_path):
    fitted.save(tmp_path / "c")
    loaded = faircal.load(tmp_path / "c")
    assert loaded.get_params() == fitted.get_params() and loaded.threshold_ == fitted.threshold_
    assert np.array_equal(match(loaded), match(fitted)) and np.array_equal(
        loaded.tail_, fitted.tail_
    )
    with pytest.raises(FileExistsError):
        fitted.save(tmp_path / "c")


@pytest.mark.parametrize("name", ["faircal", "oracle", "fsn"])
def test_version_1_files_still_open(name):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    loaded = faircal.load(FIXTURES / f"{name}.safetensors")
    found = loaded.predict_proba(expected["embeddings"], expected["pairs"], expected["groups"])
    np.testing.assert_allclose(found[:, 1], expected[name]["probability"], atol=1e-5)
    assert loaded.threshold_ == expected[name]["threshold"]
    assert loaded.set_threshold(0.2).threshold_ == expected[name]["threshold at 0.2"]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda data: data[:-9], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:-9] + b"123456789", "checksum"),
        (lambda data: data.replace(b'width\\": 8', b'width\\": 9'), "checksum"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 2'), "version 2.*upgrade"),
        (lambda data: safetensors.numpy.save({"x": E}), "not a fastflow calibrator"),
    ],
)
def test_damaged_and_newer_files_are_refused_by_name(tmp_path, spoil, message):
    (tmp_path / "mine").write_bytes(spoil((FIXTURES / "faircal.safetensors").read_bytes()))
    with pytest.raises(ValueError, match=f"mine .*{message}"):
        faircal.load(tmp_path / "mine")
