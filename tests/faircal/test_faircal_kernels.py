"""FairCal's C++ kernels against float64, for each instruction set."""

import numpy as np
import pytest
import torch

from fastflow import _cpu
from fastflow.faircal.maps import EDGE, EMPTY, Maps
from tests.backends.test_cpu_extension import FAULTS, REFUSED

every_build = pytest.mark.parametrize("isa", _cpu.instruction_sets())


def embeddings(images, width):
    rng = np.random.default_rng(width)
    values = (rng.normal(size=(images, width)) + 0.5) * rng.lognormal(0, 3, (images, 1))
    lengths = np.linalg.norm(values, axis=1)
    return np.float32(values), np.float32(lengths), values / lengths[:, None]


def call(method, *arguments, count, kind):
    out = np.zeros(count, kind)
    method(*arguments, out)
    return out


# Many pairs of a large matrix are sorted, and 100 are not.
@every_build
@pytest.mark.parametrize(
    "images, width", [(1, 1), (9, 3), (20_000, 7), (2100, 65), (1025, 128), (1100, 131), (270, 512)]
)
def test_cosines_in_any_order_and_number(isa, images, width):
    *given, unit = embeddings(images, width)
    rng = np.random.default_rng(0)
    pairs = rng.integers(images, size=(4 * images + 103, 2))

    def cosines(own, threads):
        scorer = _cpu.PairScorer(isa, threads)
        return call(scorer.cosines, *given, own.copy(), count=len(own), kind=np.float32)

    found, order = cosines(pairs, 3), rng.permutation(len(pairs))
    np.testing.assert_allclose(found, np.einsum("ij,ij->i", *unit[pairs.T]), rtol=0, atol=4e-7)
    for rows in (order, order[:100]):
        assert np.array_equal(cosines(pairs[rows, ::-1], 1), found[rows])


@every_build
@pytest.mark.parametrize(
    "images, width, clusters", [(1, 1, 1), (53, 5, 11), (100, 37, 33), (99, 16, 100), (5, 130, 128)]
)
def test_nearest_centres(isa, images, width, clusters):
    *given, unit = embeddings(images, width)
    centres = np.random.default_rng(0).normal(0, width**-0.5, (clusters, width)).astype(np.float32)
    expected = np.square(unit[:, None] - centres).sum(axis=2).argmin(axis=1)
    nearest = _cpu.PairScorer(isa, 2).nearest
    for own in (centres, np.tile(centres, (3, 1))):  # of equal centres, the first wins
        assert np.array_equal(call(nearest, *given, own, count=images, kind=np.int32), expected)


@every_build
def test_beta_maps_keep_float64s_precision(isa):
    rng, count = np.random.default_rng(0), 1501
    values = rng.lognormal(1, 2, (40, 3)) * [1, 1, -1]
    values[:2], sizes = [[1e6, 1e6, 0], [0, 0, 0]], rng.integers(4, size=40) ** 9.0
    cosines = np.float32([-1.000001, -1, 0, 1, 1.000001, *rng.uniform(-1, 1, count - 5)])
    sides = rng.integers(40, size=(count, 2), dtype=np.int32)
    table, beta = np.column_stack([values, sizes + EMPTY]), _cpu.PairScorer(isa, 2).beta
    found = call(beta, table, EDGE, cosines, sides, count=count, kind=float)
    maps = Maps(torch.tensor(values), torch.tensor(sizes))
    expected = maps(torch.tensor(cosines), *torch.tensor(sides.T))
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-300)
    assert 0 <= found.min() < 1e-100 and found.max() == 1
    turned = cosines[::-1].copy(), sides[::-1, ::-1].copy()
    assert np.array_equal(call(beta, table, EDGE, *turned, count=count, kind=float), found[::-1])


@every_build
def test_images_in_use(isa):
    pairs = np.random.default_rng(0).integers(3000, size=(2000, 2))
    found = call(_cpu.PairScorer(isa, 2).mark, pairs, count=3000, kind=bool)
    assert np.array_equal(np.flatnonzero(found), np.unique(pairs))


def arguments(method, count=3):
    values, lengths, _ = embeddings(4, 6)
    pairs, scores = np.ones((count, 2), np.int64), np.zeros(count, np.float32)
    return {
        "cosines": [values, lengths, pairs, scores],
        "mark": [pairs, np.zeros(4, bool)],
        "nearest": [values, lengths, values[:3], np.zeros(4, np.int32)],
        "beta": [np.ones((4, 4)), EDGE, scores, np.int32(pairs), np.zeros(count)],
    }[method]


def bound(method):
    return getattr(_cpu.PairScorer(_cpu.instruction_sets()[0], 2), method)


@pytest.mark.parametrize("method", ["cosines", "mark", "nearest", "beta"])
def test_a_bad_array_is_refused(method):
    given = arguments(method)
    bound(method)(*given)
    bound(method)(*arguments(method, 0))
    for i, array in enumerate(given):
        for name, fault in FAULTS.items() if isinstance(array, np.ndarray) else ():
            if name == "integers" and array.dtype.kind == "i":
                continue
            if (method, i) == ("cosines", 0) and name in ("short", "long"):
                continue  # that is another width
            if array.dtype == bool and name in ("short", "long", "byte order", "misaligned"):
                continue  # any bytes will do for the marks
            with pytest.raises(REFUSED):
                bound(method)(*given[:i], fault(array), *given[i + 1 :])
    given[-1].flags.writeable = False
    with pytest.raises(ValueError, match="not writeable"):
        bound(method)(*given)


@pytest.mark.parametrize("method", ["cosines", "mark", "beta"])
def test_an_index_out_of_range_is_refused(method):
    given = arguments(method)
    limits = np.iinfo(given[-2].dtype)
    for index in (-1, 4, limits.min, limits.max):
        given[-2][-1, -1] = index
        with pytest.raises(IndexError, match="out of range"):
            bound(method)(*given)
