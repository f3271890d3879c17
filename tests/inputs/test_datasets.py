"""Labels that a data set keeps on a GPU."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fastflow.inputs.datasets import LabelledImages

COLOURS = {"colour": ["red", "green"]}


class OnGpu(torch.Tensor):
    """As a CUDA tensor does, it reaches NumPy only through `cpu`."""

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def __array__(self, *_, **__):
        return self.numpy()

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class Named(list):
    classes = ("green", "red")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_gpu(request):
    def make(values):
        labels = torch.tensor(values)
        return labels.cuda() if request.param == "cuda" else labels.as_subclass(OnGpu)

    with pytest.raises(TypeError):
        np.asarray(make([0]))
    return make


def labels_of(data, attributes):
    images = LabelledImages(data, attributes)
    batched = torch.cat([labels for _, labels in images.batches(2)])
    assert torch.equal(images.take(images.rows)[1], batched) and batched.is_cpu
    return batched.tolist()


@pytest.mark.parametrize("wrap", [lambda data: data, DataLoader], ids=["dataset", "loader"])
@pytest.mark.parametrize("kind, expected", [(list, [0, 1, 1]), (Named, [1, 0, 0])])
def test_labels_on_a_gpu(on_gpu, wrap, kind, expected):
    data = kind((torch.zeros(3, 4, 4), label) for label in on_gpu([0, 1, 1]))
    assert labels_of(wrap(data), COLOURS) == [[label] for label in expected]


@pytest.mark.parametrize("form", [lambda row: row, tuple], ids=["vector", "tuple"])
def test_several_attributes_on_a_gpu(on_gpu, form):
    expected = [[0, 1], [1, -1], [1, 0]]
    data = [(torch.zeros(3, 4, 4), form(row)) for row in on_gpu(expected)]
    assert labels_of(data, COLOURS | {"size": ["small", "large"]}) == expected
