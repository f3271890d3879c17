"""FairCal's targets: `python -m bench.faircal PART`.

The peer is scikit-learn's KMeans with one betacal fit for each cluster, as published.
"""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

from bench.commands import measure
from fastflow import faircal
from tests.faircal.faces import faces
from tests.faircal.peer import Peer, converge

SCORE_RUNS = 7


def best(call, repeat):
    return min(timeit.repeat(call, number=1, repeat=repeat))


def speed():
    embeddings, pairs, same, *_ = faces()
    methods = {
        "peer": Peer(),
        "default": faircal.FairCal(),
        "published": faircal.FairCal(strength=0),
    }
    cases = [(name, own, pairs, same) for name, own in methods.items()]
    many = np.tile(pairs, (10, 1)), np.tile(same, 10)
    cases.append(("default, ten times the pairs", faircal.FairCal(), *many))
    times = {}
    for name, own, listed, labels in cases:
        fit = best(lambda: own.fit(embeddings, listed, labels), 2)  # noqa: B023
        score = best(lambda: own.predict_proba(embeddings, listed), SCORE_RUNS)  # noqa: B023
        times[name] = fit, score
        ratios = np.divide(times["peer"], times[name])
        print(f"{name}: fit {fit:.2f} s ({ratios[0]:.1f}x), score {score:.3f} s ({ratios[1]:.1f}x)")
    unit = normalize(embeddings)
    parts = np.array_split(pairs, 10)
    plain = best(lambda: [(unit[a] * unit[b]).sum(axis=1) for a, b in map(np.transpose, parts)], 1)
    ratio = plain / times["default"][1]
    print(f"the cosines alone, in plain NumPy: {plain:.2f} s ({ratio:.0f}x the default's scoring)")


def scoring():
    """Other orders, sizes and widths."""
    rng, bfw = np.random.default_rng(0), faces()
    count, images = len(bfw.pairs), len(bfw.embeddings)
    cases = {
        "BFW's size": (bfw, bfw.pairs),
        "the same pairs, shuffled": (bfw, rng.permutation(bfw.pairs)),
        "as many pairs, of any two images": (bfw, rng.integers(images, size=(count, 2))),
        "6,000 of the pairs": (bfw, rng.permutation(bfw.pairs)[:6000]),
        "100 pairs of 100 images": (
            bfw._replace(embeddings=bfw.embeddings[:100]),
            rng.integers(100, size=(100, 2)),
        ),
    }
    for width in (128, 301):
        data = faces(width=width)
        cases[f"width {width}, shuffled"] = data, rng.permutation(data.pairs)
    fitted = {}
    for name, (data, pairs) in cases.items():
        if (width := data.embeddings.shape[1]) not in fitted:
            fitted[width] = [own.fit(*data[:3]) for own in (Peer(), faircal.FairCal())]
        calls = (partial(own.predict_proba, data.embeddings, pairs) for own in fitted[width])
        peer, ours = (1000 * best(call, SCORE_RUNS) for call in calls)
        print(f"{name}: peer {peer:.1f} ms, default {ours:.2f} ms ({peer / ours:.1f}x)")


def agreement():
    embeddings, pairs, same, *_ = faces()
    ours = faircal.FairCal(strength=0).fit(embeddings, pairs, same)
    peer = Peer(kept=ours.cluster_centers_).fit(embeddings, pairs, same)
    found, first = (
        ours.predict_proba(embeddings, pairs)[:, 1],
        peer.predict_proba(embeddings, pairs),
    )
    exact = converge(peer, embeddings, pairs, same).predict_proba(embeddings, pairs)
    print(f"ours: log loss {log_loss(same, found):.5f}")
    for name, theirs in (("as it stops by default", first), ("run to convergence", exact)):
        error = np.abs(found - theirs)
        print(
            f"betacal {name}: log loss {log_loss(same, theirs):.5f}, {error.max():.1e} apart at "
            f"worst, within 1e-3 on {(error < 1e-3).mean():.1%} of pairs"
        )


def compare(embeddings, pairs, same, groups, folds):
    methods = {name: method() for name, method in faircal.METHODS.items()}
    methods["published"] = faircal.FairCal(strength=0)
    report = faircal.evaluate(embeddings, pairs, same, groups=groups, folds=folds, methods=methods)
    columns = ["auroc", "tpr@0.1%", "tpr@1%", "ks_mean", "fpr@0.1%_std", "fpr@1%_std"]
    print((100 * report.summary.set_index("method")[columns]).round(2).to_string())


def fairness():
    for name, data in (("BFW", faces()), ("RFW", faces(6000, 3, impostors=18_000, folds=10))):
        print(f"generated, shaped like {name}: {len(data.pairs):,} pairs")
        compare(*data)


def lfw(embeddings, pairs):
    found = faircal.read_embeddings(embeddings)
    listed = faircal.read_pairs(pairs, found.names)
    compare(found.vectors, listed.pairs, listed.same, listed.groups, listed.folds)
    seeds = {str(seed): faircal.FairCal(random_state=seed) for seed in range(20)}
    data = found.vectors, listed.pairs, listed.same
    summary = faircal.evaluate(*data, folds=listed.folds, methods=seeds).summary
    print((100 * summary[["auroc", "tpr@0.1%"]].agg(["min", "mean", "max"])).round(2))


def write_bfw(folder, times):
    """Embeddings, and a table with BFW's 17 columns, whose rows come `times` over."""
    embeddings, pairs, same, groups, folds = faces()
    person = np.arange(len(embeddings)) // 25
    kinds = np.array(["asian_females", "black_males", "indian_females", "white_males"])[groups]
    names = np.array([f"{kinds[i]}/n{n:06}/{i % 25:04}_01.jpg" for i, n in enumerate(person)])
    np.savez(Path(folder, "faces.npz"), embeddings=embeddings, files=names)

    def both(name, values):
        return {f"{name}{side + 1}": values[pairs[:, side]] for side in (0, 1)}

    table = {"fold": folds, **both("p", names), "label": same.astype(int)}
    table |= both("id", person) | both("att", kinds)
    table |= dict.fromkeys(("vgg16", "resnet50", "senet50"), "0.820038583")
    table |= both("a", kinds.astype("U2")) | both("g", groups % 2) | both("e", kinds.astype("U1"))
    header, rows = pd.DataFrame(table).to_csv(index=False).split("\n", 1)
    with Path(folder, "pairs.csv").open("w") as file:
        file.writelines([header, "\n", *[rows] * times])


def command(times="1"):
    with tempfile.TemporaryDirectory() as name:
        write_bfw(name, int(times))
        data, saved = [Path(name, "faces.npz"), Path(name, "pairs.csv")], Path(name, "calibrator")
        print("fit:", measure("faircal", "fit", *data, "--out", saved), flush=True)
        print("score:", measure("faircal", "score", saved, *data, "--out", Path(name, "s.csv")))
        print("evaluate:", measure("faircal", "evaluate", *data, "--out", Path(name, "report")))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, scoring, fairness, agreement, command, lfw)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("inputs", nargs="*", help="lfw: embeddings and pairs; command: a multiple")
    args = parser.parse_args()
    parts[args.part](*args.inputs)
