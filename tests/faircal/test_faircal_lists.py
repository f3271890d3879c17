"""Lists of pairs and of identities, as they are published."""

import numpy as np
import pandas as pd
import pytest

from fastflow import faircal
from fastflow.faircal.files.embeddings import Embeddings
from fastflow.faircal.groups import by_index

NAMES = ["a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg"]
FOUND = Embeddings("e.npz", np.eye(4), NAMES)


@pytest.fixture
def listing(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "list.txt").write_text(text, encoding)
        return tmp_path / "list.txt"

    return write


@pytest.mark.parametrize(
    "text, names",
    [
        ("a/1.jpg a/2.jpg 1\na/2.jpg b/4.jpg 0\n", NAMES),
        ("# pairs\n1,a/1.jpg,a/2.jpg\n0,a/2.jpg,b/4.jpg\n", NAMES),
        ("1\t2\tsame\n2\t4\tdifferent\n", NAMES),
        ("1 2 1\n2 4 0\n", NAMES),
        ("1.jpg 2.jpg 1\n2.jpg 4.jpg -1\n", NAMES),
        ("1.jpg 7\n2.jpg 7\n2.jpg 0\n4.jpg 0\n", NAMES),
        ("0 1 true\n1 3 false\n", None),
    ],
)
def test_pairs_with_no_header(listing, text, names):
    found = faircal.read_pairs(listing(text), names)
    assert found.pairs.tolist() == [[0, 1], [1, 3]] and found.same.tolist() == [True, False]


def test_pairs_with_no_labels_can_only_be_scored(listing):
    path = listing("1.jpg 2.jpg\n")
    assert faircal.read_pairs(path, NAMES, labelled=False).pairs.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="which pairs match"):
        faircal.read_pairs(path, NAMES)


def test_pairs_that_lack_an_embedding_are_named_and_left_out(listing):
    path = listing("p1,p2,same,fold\n1,9,0,1\n1,2,1,2\n")
    with pytest.warns(UserWarning, match="no embedding: '9'. 1 of its 2 pairs"):
        found = faircal.read_pairs(path, NAMES)
    assert found.pairs.tolist() == [[0, 1]] and found.folds.tolist() == ["2"]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("file,identity\n1,1.1\n2,1.10\n3,007\n4,7\n", ["1.1", "1.10", "007", "7"]),
        ("1.jpg 5\n2.jpg 5\n3.jpg 1\n4.jpg 1\n", ["5", "5", "1", "1"]),
        ("Al,a/1\nal,a/2\nBo,b/3\nBo,b/4\n", ["Al", "al", "Bo", "Bo"]),
        ("\n".join(NAMES), ["a", "a", "b", "b"]),
        ("1\n1\n2\n2\n", ["1", "1", "2", "2"]),
    ],
)
def test_identities_are_exact_and_need_no_header(listing, text, expected):
    found = FOUND.by_table(listing(text), None, None)
    assert found.identities == expected and np.array_equal(found.vectors, np.eye(4))


def test_identities_of_more_images_than_were_embedded(listing):
    path = listing("9.jpg кот\n4.jpg пёс\n1.jpg кот\n", "cp1251")
    with pytest.warns(UserWarning, match="1 of its 3 rows are left out"):
        found = FOUND.by_table(path, None, None, "cp1251")
    assert found.identities == ["пёс", "кот"] and found.vectors.argmax(1).tolist() == [3, 0]


def test_a_series_goes_by_the_index_of_the_pairs_or_of_the_embeddings():
    table = pd.DataFrame({"a": [0, 1, 2], "b": [1, 2, 3], "same": [1, 0, 0]})
    vectors, groups = pd.DataFrame(np.eye(4), NAMES), pd.Series(list("xxyy"), NAMES)
    same, own = by_index(vectors, table[["a", "b"]][::-1], same=table.same, groups=groups[::-1])
    assert same.tolist() == [0, 0, 1] and own.tolist() == list("xxyy")
    with pytest.raises(ValueError, match="row numbers in another order"):
        faircal.evaluate(
            np.eye(4), table[["a", "b"]], table.same, groups=pd.Series(list("xxyy"))[::-1]
        )
