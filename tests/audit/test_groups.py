"""The one coding of groups, which the report and FairCal share."""

import numpy as np
import pandas as pd
import pytest
import torch

from fastflow.audit.groups import Groups, code_groups


def test_every_form_of_a_missing_value_is_the_last_group():
    codes, names = code_groups([["b", None], [np.nan, " "], ["(missing)", "a"], [pd.NA, "b"]])
    assert names == ["a", "b", "(missing)"]
    assert codes.tolist() == [[1, 2], [2, 2], [2, 0], [2, 1]]


def test_a_group_takes_its_commonest_spelling():
    with pytest.warns(UserWarning, match="count as one"):
        codes, names = code_groups(["asian", "Asian", "Black", "Asian "])
    assert (codes.tolist(), names) == ([0, 0, 1, 0], ["Asian", "Black"])


def test_numbers_keep_their_order():
    codes, names = code_groups(torch.tensor([10, 9, 10]))
    assert (codes.tolist(), names) == ([1, 0, 1], ["9", "10"])


def test_the_limit_is_on_intersections():
    columns = {"a": [i % 25 for i in range(525)], "b": [i // 25 for i in range(525)]}
    with pytest.raises(ValueError, match="groups of a × b is 525, and the limit is 500"):
        Groups(columns, 525, "")
