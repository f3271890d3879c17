"""Embeddings and pairs as people have them, and `fastflow faircal`."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from fastflow import faircal
from fastflow.cli import faircal as faircal_command
from fastflow.cli.main import main
from fastflow.faircal import read_embeddings, read_pairs, search, vectors
from fastflow.faircal.files.protocol import pairs_for
from tests.faircal.faces import faces

E, PAIRS, SAME, GROUPS, FOLD = faces(80, 4, 16, 1200, folds=2)
NAMES = np.array([f"g{g}/m.0{i // 4}/m.0{i // 4}_{i % 4 + 1:04}.jpg" for i, g in enumerate(GROUPS)])
LFW = "2\t1\nAl\t1\t12\nAl\t1\tBo_B\t1\nBo_B\t1\t2\nBo_B\t2\tAl\t12\n"


def run(*arguments):
    return main(["faircal", *map(str, arguments)])


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A folder with e.npz and a table like BFW's."""
    monkeypatch.chdir(tmp_path)
    np.savez("e.npz", embeddings=E, files=NAMES)
    (p1, p2), (att1, att2) = NAMES[PAIRS.T], GROUPS[PAIRS.T]
    table = {"fold": FOLD, "p1": p1, "p2": p2, "label": SAME * 1, "att1": att1, "att2": att2}
    pd.DataFrame(table).to_csv("bfw.csv", index=False)
    return tmp_path


@pytest.mark.parametrize(
    "pattern", ["{0}/{0}_{1:04}.jpg", "{0}_{1}", "C:\\lfw\\{0}\\{0}_{1:04}.PNG", "x/{0}/{1:03}.jpg"]
)
@pytest.mark.parametrize(
    "text", [LFW, "\ufeff" + LFW.replace("\t", "  ").replace("\n", " \r\n\r\n")]
)
def test_lfws_list(tmp_path, pattern, text):
    (tmp_path / "pairs.txt").write_bytes(text.encode())
    names = [pattern.format(*image) for image in [("Al", 1), ("Al", 12), ("Bo_B", 1), ("Bo_B", 2)]]
    found = read_pairs(tmp_path / "pairs.txt", names)
    assert found.pairs.tolist() == [[0, 1], [0, 2], [2, 3], [3, 1]]
    assert found.same.tolist() == [True, False] * 2 and found.folds.tolist() == [1, 1, 2, 2]


def test_lfws_list_as_csv(tmp_path):
    (tmp_path / "pairs.csv").write_text("name,imagenum1,imagenum2,\nAl,1,2,\nAl,2,Bo,1\n")
    found = read_pairs(tmp_path / "pairs.csv", ["Al_0001", "Al_0002", "Bo_0001"])
    assert found.pairs.tolist() == [[0, 1], [1, 2]] and found.folds is None


def test_rfws_lists_with_one_identity_in_two_groups(tmp_path):
    paths = [tmp_path / f"{group}_pairs.txt" for group in ("African", "Asian")]
    for path in paths:
        path.write_text(("m.0a\t1\t2\n" * 300 + "m.0a\t1\tm.0b\t1\n" * 300) * 2)
    images = ["m.0a/m.0a_0001", "m.0a/m.0a_0002", "m.0b/m.0b_0001"]
    names = [f"data/{group}/{image}" for group in ("Asian", "African") for image in images]
    found = read_pairs(paths, names)
    assert found.pairs[::600].tolist() == [[3, 4], [3, 4], [0, 1], [0, 1]]
    assert found.folds[::600].tolist() == [1, 2, 1, 2] and found.groups[-1, 0] == "Asian"
    with pytest.raises(ValueError, match=r"no embedding: 'm.0a_0001'"):
        read_pairs(paths, names[1:])
    with pytest.raises(ValueError, match="fits 2 embeddings"):
        read_pairs(paths, images * 2)
    with pytest.raises(ValueError, match=r"no embedding: 'm.0a_0001'"):
        read_pairs(paths[1], names[1:])  # and not the namesake's
    flat = read_pairs(paths, images * 2, ["asian"] * 3 + ["african"] * 3)
    assert np.array_equal(flat.pairs, found.pairs)


def test_lfws_two_parts_and_a_match_written_in_full(tmp_path):
    paths = [tmp_path / f"pairsDev{part}.txt" for part in ("Train", "Test")]
    for path in paths:
        path.write_text("1\nAl 1 Al 2\nAl 1 Bo 1\n")
    found = read_pairs(paths, ["Al_0001", "Al_0002", "Bo_0001"])
    assert found.same.tolist() == [True, False] * 2 and len(set(found.groups.ravel())) == 1


@pytest.mark.parametrize(
    "text, names",
    [
        ("p1,p2,label\na/1.jpg,b/1.jpg,0", ["/data/b/1.jpg", "/data/a/1.jpg"]),
        ("Image 1;Image 2;Same\n.\\x\\a.JPG;x\\b.jpg;FALSE", ["b", "a"]),
        ("left,right,match\nm.0a,é,impostor", ["e\u0301.png", "m.0a.jpg"]),
        ("file1,file2,same\na.png,a.jpg,no", ["a.jpg", "a.png"]),
        ("file1,file2,same\n1.0,0,0.0", None),
    ],
)
def test_tables_name_images_in_many_ways(tmp_path, text, names):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    found = read_pairs(tmp_path / "t.csv", names)
    assert found.pairs.tolist() == [[1, 0]] and found.same.tolist() == [False]


@pytest.mark.parametrize(
    "text, message",
    [
        ("p1,p2,label\n1.jpg,2.jpg,1", "fits 2 embeddings"),
        ("p1,p2,label\nc/1.jpg,2.jpg,1", "no embedding: 'c/1.jpg'"),
        ("p1,p2,label\na/2.jpg,b/2.jpg,0", "names both"),
        ("p1,p2,label\na/1,2,maybe", "row 2: 'label' must be true or false"),
        ("p1,p2,label,same\na/1,2,1,0", "with --same"),
        ("p1,p2,label,fold\na/1,2,1,1\na/1,2,1,n/a", "row 3: the fold 'n/a'"),
        ("x,y,label\na/1,2,1", "with --columns"),
        (LFW.rsplit("Bo_B", 1)[0], "has 3 pairs, and its first line says 4"),
        (LFW.replace("Bo_B\t1\t2", "Bo_B\t1"), "row 4: .* is neither"),
    ],
)
def test_unclear_pairs_are_refused(tmp_path, text, message):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_pairs(tmp_path / "t.txt", ["a/1.jpg", "b/1.jpg", "2.jpg"])


def test_embeddings_in_every_container(here):
    np.save("e.npy", E)
    np.savez("bytes.npz", feats=E, labels=SAME, boxes=np.ones((len(E), 4)), paths=NAMES.astype("S"))
    np.savez("each.npz", **dict(zip(NAMES, E[:, None], strict=True)))
    safetensors.numpy.save_file({"x": E}, "e.safetensors", {"files": json.dumps(NAMES.tolist())})
    safetensors.torch.save_file({"x": torch.tensor(E).bfloat16()}, "brain.safetensors")
    (here / "names.txt").write_text("\r\n".join(f"{name}\t0" for name in NAMES) + "\r\n")
    pd.DataFrame({"paths": NAMES}).to_csv("names.csv")
    given = [["e.npy", "names.txt"], ["brain.safetensors", "names.csv"], ["e.safetensors"]]
    for files in (*given, ["bytes.npz"], ["each.npz"]):
        found = read_embeddings(*files)
        assert found.names == NAMES.tolist()
        np.testing.assert_allclose(found.vectors, E, rtol=2**-8)


def test_fit_score_and_evaluate(here, capsys):
    assert list(faircal.METHODS) == list(faircal_command.METHODS)
    assert run("fit", "e.npz", "bfw.csv", "--clusters", 4, "--fpr", 0.01, "--out", "c") == 0
    assert run("score", "c", "e.npz", "bfw.csv", "--out", "s.csv") == 0
    expected, found = faircal.FairCal(4, fpr=0.01).fit(E, PAIRS, SAME), pd.read_csv("s.csv")
    np.testing.assert_allclose(found.probability, expected.predict_proba(E, PAIRS)[:, 1], rtol=1e-6)
    assert np.array_equal(found.accepted, expected.predict(E, PAIRS))
    assert np.array_equal(found.file2, NAMES[PAIRS[:, 1]])

    np.savez("probes.npz", embeddings=E[:2], names=["=1+1", "b"])
    for top, count in ([], len(E)), (["--top", 3], 3):
        search = ["--gallery", "e.npz", *top, "--out", "s.csv", "--overwrite"]
        assert run("score", "c", "probes.npz", *search) == 0
        found = pd.read_csv("s.csv")
        assert list(found.file1) == ["'=1+1"] * count + ["b"] * count
        assert (found.file2[0], found.probability[0] > 0.99) == (NAMES[0], True)

    assert run("evaluate", "e.npz", "bfw.csv", "--clusters", 4, "--out", "report") == 0
    saved = json.loads((here / "report/report.json").read_text())
    assert [len(saved[name]) for name in ("summary", "groups", "folds")] == [5, 20, 10]
    capsys.readouterr()
    assert run("evaluate", "e.npz", "bfw.csv", "--calibrator", "c") == 0
    assert "cross-validation" not in capsys.readouterr().out


def test_identities_in_place_of_pairs(here, capsys):
    people = np.arange(len(E)) // 4
    np.savez("known.npz", embeddings=E, identities=people)
    table = pd.DataFrame({"file": NAMES, "person": people, "race": GROUPS})[::-1]
    table.to_excel("people.xlsx", index=False)
    for given in ["known.npz"], *(["e.npz", "--identities", s] for s in ("folders", "people.xlsx")):
        assert run("fit", *given, "--method", "baseline", "--out", "c", "--overwrite") == 0
        assert "480 matches and 50,560 impostor" in capsys.readouterr().out
    assert run("evaluate", *given, "--group", "race", "--method", "oracle") == 0
    assert "FPR at 1%, STD" in capsys.readouterr().out


def test_a_table_of_identities_keeps_the_embeddings_groups(here):
    np.savez("g.npz", embeddings=E, files=NAMES, groups=GROUPS)
    pd.DataFrame({"file": NAMES, "person": np.arange(len(E)) // 4})[:9:-1].to_csv("t.csv")
    found = read_embeddings("g.npz").by_table("t.csv", None, None)
    assert found.groups == GROUPS[:9:-1].astype(str).tolist()


def test_folders_that_look_alike_are_two_people(here, capsys):
    names = [f"{person}/{i}.jpg" for person in ("7", "007", "Al", "AL") for i in range(2)]
    np.savez("few.npz", embeddings=E[:8], files=names)
    assert run("fit", "few.npz", "--identities", "folders", "--out", "c") == 0
    assert "4 matches and 24 impostor" in capsys.readouterr().out


def test_a_gallery_may_exceed_what_one_call_holds(here, monkeypatch):
    faircal.Baseline().fit(E, PAIRS, SAME).save("c")
    np.save("probes.npy", E[:2])
    np.save("gallery.npy", np.tile(E, (10, 1)))
    monkeypatch.setattr(vectors, "MAX_VALUES", 3000 * E.shape[1])
    assert run("score", "c", "probes.npy", "--gallery", "gallery.npy", "--top", 1) == 0


@pytest.mark.parametrize(
    "command, message",
    [
        ("fit zero.npz bfw.csv --out d", "'g0/m.00/m.00_0002.jpg' in zero.npz is zero"),
        ("score c e.npz --gallery zero.npz", "'g0/m.00/m.00_0002.jpg' in zero.npz is zero"),
        ("score c narrow.npz bfw.csv", "width 8, and the calibrator was fitted to width 16"),
        ("fit objects.npz bfw.csv --out d", "astype(str)"),
        ("fit cut.npz bfw.csv --out d", "cut.npz cannot be read"),
        ("fit e.npz --out d", "--identities"),
        ("fit e.npz bfw.csv --out c", "--overwrite"),
        ("score c e.npz bfw.csv --out bfw.csv --overwrite", "also an input"),
        ("score e.npz e.npz bfw.csv", "e.npz is truncated or damaged"),
        ("fit e.npz bfw.csv --method gst --clusters 3 --out d", "--clusters has no effect"),
        ("fit e.npz bfw.csv --group race --out d", "no column 'race'"),
    ],
)
def test_an_error_is_one_line(here, capsys, command, message):
    faircal.Baseline().fit(E, PAIRS, SAME).save("c")
    np.savez("zero.npz", embeddings=E * (np.arange(len(E)) != 1)[:, None], files=NAMES)
    np.savez("short.npz", embeddings=E[1:], files=NAMES[1:])
    np.savez("narrow.npz", embeddings=E[:, :8], files=NAMES)
    np.savez("objects.npz", embeddings=E, files=NAMES.astype(object))
    (here / "cut.npz").write_bytes((here / "e.npz").read_bytes()[:-99])
    assert run(*command.split()) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not (here / "d").exists()


@pytest.mark.parametrize("top", [None, 3, 1000])
def test_a_search_comes_in_tables_of_whole_probes(here, monkeypatch, top):
    monkeypatch.setattr(search, "TABLE_ROWS", 7)
    calibrator = faircal.FairCal(4, fpr=0.01).fit(E, PAIRS, SAME)
    np.save("probes.npy", E[:5])
    sides = read_embeddings("probes.npy"), read_embeddings("e.npz")
    tables = list(search.search_gallery(calibrator, *sides, top=top))
    assert list(map(len, tables)) == ([6, 6, 3] if top == 3 else [len(E)] * 5)
    found, matrix = pd.concat(tables), calibrator.score_gallery(E[:5], E)
    columns = pd.Index(NAMES).get_indexer(found.file2)
    np.testing.assert_allclose(
        found.probability, matrix[found.file1.astype(int), columns], atol=1e-5
    )
    expected = -np.sort(-matrix)[:, :top] if top else matrix
    np.testing.assert_allclose(found.probability, expected.ravel(), atol=1e-5)
    assert np.array_equal(found.accepted, found.probability > calibrator.threshold_)


def test_pairs_take_the_embeddings_groups_and_names_need_not_be_utf8(here):
    names = [f"\udce9{name}" for name in NAMES]
    np.savez("g.npz", embeddings=E, files=names, groups=GROUPS, identities=np.arange(len(E)) // 4)
    found = read_embeddings("g.npz")
    made = pairs_for(found)
    assert np.array_equal(made.groups, GROUPS.astype(str)[made.pairs])
    calibrator = faircal.Oracle().fit(E, made.pairs, made.same, made.groups)
    (table,) = search.score_pairs(calibrator, found, made)
    assert list(table) == ["file1", "file2", "probability"]
    assert table.file2.tolist() == [names[row] for row in made.pairs[:, 1]]
