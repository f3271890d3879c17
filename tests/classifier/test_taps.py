"""Finding taps, and pooling them."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import fastflow
from fastflow.classifier.features import pool_tap
from fastflow.classifier.probing import probe_images
from fastflow.classifier.taps import find_taps
from fastflow.head.reader import Tap
from fastflow.inference.encoded import taps_of
from fastflow.training import budget
from fastflow.training.settings import Settings
from tests.models import PREPROCESS, TinyNet

VIT = {"hidden_size": 16, "num_hidden_layers": 8, "num_attention_heads": 2, "image_size": 64}
SMALL = {"embed_dim": 16, "depth": 8, "num_heads": 2, "img_size": 64}


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.fc = nn.Conv2d(3, 16, 8, 8), nn.Linear(16, 2)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 16) for _ in range(4))

    def forward(self, x):
        x = self.patches(x).flatten(2).permute(2, 0, 1)
        for block in self.blocks:
            x = block(x)
        return self.fc(x.mean(dim=0))


class OneRelu(nn.Module):
    """Its stages end in calls of one layer."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3 + i, 4 + i, 2, 2) for i in range(4))
        self.relu, self.fc = nn.ReLU(inplace=True), nn.Linear(7, 2)

    def forward(self, x):
        for conv in self.convs:
            x = self.relu(conv(x))
        return self.fc(x.mean(dim=(2, 3)))


@torch.no_grad()
def found(net, layers=None, shape=(3, 64, 64)):
    return find_taps(net.eval(), probe_images(shape, torch.device("cpu")), layers)


@pytest.mark.parametrize(
    ("make", "pattern", "places", "axes"),
    [
        (lambda: timm.create_model("resnet10t"), "layer{}", (1, 2, 3, 4), "NCHW"),
        (torchvision.models.resnet18, "layer{}", (1, 2, 3, 4), "NCHW"),
        (torchvision.models.mobilenet_v2, "features{}", (".3", ".6", ".13", ""), "NCHW"),
        (lambda: timm.create_model("test_vit", **SMALL), "blocks.{}", (1, 3, 5, 7), "NTC"),
        (
            lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)),
            "encoder.layer.{}",
            (1, 3, 5, 7),
            "NTC",
        ),
        (TokensFirst, "blocks.{}.norm2", range(4), "TNC"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 2)), "", (), ""),
    ],
)
def test_auto_finds_stages_and_blocks(make, pattern, places, axes):
    assert [(t.layer, t.axes) for t in found(make())] == [(pattern.format(i), axes) for i in places]


def test_channels_may_come_last():
    net = torchvision.models.SwinTransformer([4, 4], 8, [1, 1, 1, 1], [1, 1, 1, 1], [2, 2])
    taps = found(net)
    assert [tap.channels for tap in taps] == [8, 16, 32, 64] and taps[0].axes == "NHWC"


def test_each_call_of_a_shared_layer_is_a_tap():
    net, images = OneRelu(), torch.randn(3, 3, 64, 64, requires_grad=True)
    taps = found(net)
    assert [(tap.layer, tap.call) for tap in taps] == [("relu", call) for call in range(4)]
    model = fastflow.Model(net, ["a", "b"], input_shape=(3, 64, 64))
    pooled = model.readout.read(net, images, taps=taps[:1]).features[:, 7:]
    expected = nn.functional.avg_pool2d(net.convs[0](images).relu(), 8).flatten(1)
    torch.testing.assert_close(pooled, expected)


def test_a_tap_before_a_relu_in_place_has_its_own_values_and_a_gradient():
    net, images = TinyNet().eval(), torch.randn(2, 3, 17, 17, requires_grad=True)
    readout = fastflow.Model(net, ["a", "b"]).readout
    pooled = readout.read(net, images, taps=found(net, ["body.1"])).features[:, 12:]
    torch.testing.assert_close(pooled, nn.functional.avg_pool2d(net.body[:2](images), 2).flatten(1))
    assert torch.autograd.grad(pooled.sum(), images)[0].any()


@pytest.mark.parametrize("extra", [0, 1, 3])
@pytest.mark.parametrize("sides", [(8, 8), (8, 4), (4, 12), (4, 4)])
@pytest.mark.parametrize("axes", ["NTC", "NCT", "TNC"])
def test_tokens_are_pooled_as_the_map_that_they_came_from(extra, sides, axes):
    cells = torch.randn(2, 5, *sides)
    tokens = torch.cat([torch.full((2, extra, 5), 99.0), cells.flatten(2).mT], dim=1)
    tokens = tokens.permute(*("NTC".index(axis) for axis in axes))
    pooled = pool_tap(
        tokens, Tap("", 0, axes, 5, 4, 2), (2, 3, *(14 * s + 3 * (s == 4) for s in sides))
    )
    torch.testing.assert_close(pooled, nn.functional.adaptive_avg_pool2d(cells, 2).flatten(1))


@pytest.mark.parametrize("grid", [1, 2, 4])
def test_every_pixel_of_any_map_counts_in_a_cell_near_it(grid):
    for side in range(1, 31):
        rows = torch.eye(side)[:, None, :, None].expand(-1, 1, -1, 3)
        cells = pool_tap(rows, Tap("", 0, "NCHW", 1, grid, grid), ()).view(side, grid, grid)[..., 0]
        torch.testing.assert_close(cells.sum(dim=0), torch.ones(grid))
        assert cells.any(dim=1).all() and cells.argmax(dim=1).diff().ge(0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"taps": ["bodi"]}, "no layer 'bodi' to tap: it has 'body'"),
        ({"taps": "body"}, "or a list of layer names"),
        ({"taps": True}, "or a list of layer names"),
        ({"taps": ["body"], "anchored": False}, "taps has no effect"),
        ({"taps": [], "conditioning": "prediction"}, "taps has no effect"),
    ],
)
def test_bad_taps_are_refused_when_the_model_is_made(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastflow.Model(TinyNet(), ["a", "b"], **options)


def test_a_head_alone_has_no_layers_and_the_published_head_no_reader():
    with pytest.raises(ValueError, match="a head alone has no layers"):
        fastflow.Model.from_features(4, ["a", "b"], taps=["body"])
    assert fastflow.Model(TinyNet(), ["a", "b"], anchored=False).taps is None


def test_a_layer_that_does_not_run_is_refused_before_training(photos, monkeypatch):
    net = TinyNet()
    net.spare = nn.Linear(2, 2)
    model = fastflow.Model(net, ["red", "blue"], preprocess=PREPROCESS, taps=["spare"])
    monkeypatch.setattr("fastflow.training.stages.Trainer", None)
    with pytest.raises(ValueError, match="'spare' did not run"):
        fastflow.fit(model, photos / "train", photos / "val", train_classifier=True)


def test_an_encoders_layers_go_by_its_own_names():
    encoder = timm.create_model("resnet10t", num_classes=0)
    model = fastflow.Model(encoder, ["a", "b"], preprocess=PREPROCESS, taps=["layer1"])
    assert [tap.layer for tap in taps_of(model, None)] == ["encoder.layer1"]


@pytest.mark.parametrize(
    ("images", "classes", "grids", "views"),
    [
        (7000, 2, [4, 4, 4, 2], 2),
        (100_000, 2, [4, 4, 2, 1], 1),
        (100_000, 1000, [2, 2, 1, 1], 1),
        (3_000_000, 2, [], 1),
    ],
)
def test_the_cache_has_a_bound(images, classes, grids, views):
    taps = [Tap(f"layer{i}", 0, "NCHW", 64 << i, 4, 4) for i in range(4)]
    model = fastflow.Model.from_features(512, range(classes))
    kept, passes = budget.affordable(model, taps, images, images // 6, Settings())
    assert ([tap.grid for tap in kept], passes) == (grids, views)
    rows = (passes + 1 / 6) * images
    size = (2 * sum(tap.width for tap in kept) + 4 * (512 + classes)) * rows
    assert size <= budget.CACHE_BYTES or not kept
