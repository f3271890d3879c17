"""Logits, last layers and channels are found by running the classifier."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from torch import nn

import fastflow
from tests.heads import randomise
from tests.models import PREPROCESS

TWO, BOTH = ["a", "b"], {"red": ["no", "yes"], "Size": ["s", "m", "l"]}
IMAGES = torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "aux logits")


class Net(nn.Module):
    """`end` makes the output of the pooled features. No layer is declared where it runs."""

    def __init__(self, end):
        super().__init__()
        self.fc, self.size, self.one = nn.Linear(8, 2), nn.Linear(8, 3), nn.Linear(8, 1)
        self.conv, self.pixels = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 2, 1)
        self.aux, self.attention, self.end = nn.Linear(3, 2), nn.Conv2d(8, 1, 1), end

    def features(self, x):
        x = self.conv(x)
        return 9 * (x * self.attention(x).sigmoid()).mean((2, 3))

    def forward(self, x):
        return self.end(self, self.features(x), self.aux(x.mean((2, 3))))


def fc(net, h):
    return net.fc(h).softmax(1)


def one(net, h):
    return torch.cat([1 - net.one(h).sigmoid(), net.one(h).sigmoid()], 1)


def both(net, h):
    return torch.cat([net.fc(h).softmax(1), net.size(h).softmax(1)], 1)


WORK = {
    "plain": (lambda n, h, aux: n.fc(h), TWO, fc),
    "auxiliary": (lambda n, h, aux: (n.fc(h), aux), TWO, fc),
    "auxiliary in training": (lambda n, h, aux: (n.fc(h), aux) if n.training else n.fc(h), TWO, fc),
    "features first": (lambda n, h, aux: (h, n.fc(h)), TWO, fc),
    "named tuple": (lambda n, h, aux: Pair(aux, n.fc(h)), TWO, fc),
    "dict": (lambda n, h, aux: {"aux": aux, "logits": n.fc(h)}, TWO, fc),
    "nested": (lambda n, h, aux: {"h": h, "all": {"y": n.fc(h), "i": h.argmax(1)}}, TWO, fc),
    "object": (lambda n, h, aux: SimpleNamespace(logits=n.fc(h)), TWO, fc),
    "squeezed": (lambda n, h, aux: n.fc(h.squeeze()).squeeze(), TWO, fc),
    "one squeezed": (lambda n, h, aux: n.one(h).squeeze(), TWO, one),
    "unflattened": (
        lambda n, h, aux: n.pixels(h[..., None, None]),
        TWO,
        lambda n, h: n.pixels(h[..., None, None]).flatten(1).softmax(1),
    ),
    "softmax": (lambda n, h, aux: n.fc(h).softmax(1), TWO, fc),
    "softmax in eval": (lambda n, h, aux: n.fc(h) if n.training else fc(n, h), TWO, fc),
    "log softmax": (lambda n, h, aux: n.fc(h).log_softmax(1), TWO, fc),
    "exp of it": (lambda n, h, aux: n.fc(h).log_softmax(1).exp(), TWO, fc),
    "sigmoid": (lambda n, h, aux: n.one(h).sigmoid()[:, 0], TWO, one),
    "shared layer": (lambda n, h, aux: (fc(n, h), fc(n, -h)), TWO, fc),
    "log of a mean": (lambda n, h, aux: ((fc(n, h) + fc(n, h)) / 2).log(), TWO, fc),
    "tuple of heads": (lambda n, h, aux: (n.fc(h), n.size(h)), BOTH, both),
    "dict of heads": (lambda n, h, aux: {"size": n.size(h), "Red": fc(n, h), "h": h}, BOTH, both),
    "joined heads": (lambda n, h, aux: torch.cat([n.fc(h), n.size(h)], 1), BOTH, both),
    "two like heads": (
        lambda n, h, aux: (n.fc(h), n.size(h)[:, :2] * 0 + n.pixels(h[..., None, None])[..., 0, 0]),
        {"x": TWO, "y": TWO},
        lambda n, h: torch.cat([fc(n, h), n.pixels(h[..., None, None])[..., 0, 0].softmax(1)], 1),
    ),
}


@pytest.mark.parametrize("preprocess", [PREPROCESS, None])
@pytest.mark.parametrize("kind", WORK)
def test_any_output_gives_the_classifiers_own_probabilities(kind, preprocess, tmp_path):
    end, classes, right = WORK[kind]
    net = Net(end)
    model = fastflow.Model(net, classes, preprocess=preprocess)
    with torch.no_grad():
        features = net.features(IMAGES)
        expected = right(net, features)
    torch.testing.assert_close(model.encode(IMAGES).features[:, :8], features)
    for count in (1, 2, 5):
        found = fastflow.sample(model, IMAGES[:count], precision="float32").probs
        torch.testing.assert_close(found, expected[:count])
    torch.testing.assert_close(model.train()(IMAGES).exp(), expected)
    model.save(tmp_path)
    assert fastflow.load(tmp_path, Net(end)).readout == model.readout


@pytest.mark.parametrize("kind", ["softmax", "dict of heads", "features first"])
def test_an_engine_reads_the_same_logits(kind):
    end, classes, _ = WORK[kind]
    model = randomise(fastflow.Model(Net(end), classes, preprocess=PREPROCESS))
    before = fastflow.sample(model, IMAGES, precision="float32").probs
    assert fastflow.optimize(model) == "native"
    torch.testing.assert_close(fastflow.sample(model, IMAGES, precision="float32").probs, before)


@pytest.mark.parametrize(
    ("end", "classes", "message"),
    [
        (lambda n, h, aux: {"x": n.fc(h), "y": aux}, TWO, r"several outputs.*x: \[2, 2\].*y: "),
        (lambda n, h, aux: (n.size(h), n.fc(h)), BOTH, r"no output with.*0: \[2, 3\].*1: "),
        (lambda n, h, aux: (fc(n, h) + aux.softmax(1)) / 2, TWO, "probabilities that are not"),
        (lambda n, h, aux: (n.one(h) / 3).sigmoid(), TWO, "probabilities that are not"),
        (lambda n, h, aux: 100 * fc(n, h), TWO, "probabilities that are not"),
        (lambda n, h, aux: (n.one(h).sigmoid() + n.one(-h).sigmoid() ** 2) / 2, TWO, "probabilit"),
        (lambda n, h, aux: n.fc(h).argmax(1), TWO, "must return logits"),
        (lambda n, h, aux: h @ n.fc.weight.T, TWO, "no linear layer makes.*feature_layer="),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(end, classes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastflow.Model(Net(end), classes, preprocess=PREPROCESS)


SMALL_SWIN = {"depths": (1, 1, 1, 1), "embed_dim": 8, "num_heads": (1, 1, 1, 1)}


@pytest.mark.parametrize(
    ("name", "options", "size", "layer", "axes"),
    [
        ("swin_tiny_patch4_window7_224", SMALL_SWIN, (128, 64), "norm", (1, 2)),
        ("swin_tiny_patch4_window7_224", SMALL_SWIN, (32, 32), "layers.0", (1, 2)),  # 8 × 8 × 8
        ("resnet10t", {}, (256, 128), "layer1", (2, 3)),  # 64 × 64 × 32
        ("test_convnext", {}, (96, 96), "stages.0", (2, 3)),  # 24 × 24 × 24
        ("test_convnext", {}, (96, 96), "stages.0.blocks.0.norm", (1, 2)),
        ("test_vit", {}, (128, 128), "blocks.0", (1,)),
    ],
)
def test_a_named_layer_is_averaged_over_its_pixels(name, options, size, layer, axes):
    options = options | ({"img_size": size} if "swin" in name or "vit" in name else {})
    net, images = timm.create_model(name, num_classes=2, **options), torch.randn(2, 3, *size)
    preprocess, outputs = fastflow.Preprocess(size, [0.5] * 3, [0.5] * 3), []
    model = fastflow.Model(net.eval(), TWO, preprocess=preprocess, feature_layer=layer)
    net.get_submodule(layer).register_forward_hook(lambda *args: outputs.append(args[2].mean(axes)))
    torch.testing.assert_close(model.encode(images).features, outputs[0])


def test_channels_are_followed_through_a_shuffle():
    net = torchvision.models.shufflenet_v2_x0_5(num_classes=2)
    model = fastflow.Model(net, TWO, input_shape=(3, 96, 64), feature_layer="stage4")
    assert model.head.feature_width == 192


def test_a_narrow_classifier_may_widen_its_logits():
    net = Net(lambda n, h, aux: n.fc(h).float() / 2).bfloat16()
    assert fastflow.Model(net, TWO, preprocess=PREPROCESS).last_layer == "fc"


def test_an_encoders_map_is_averaged_over_its_pixels(tmp_path):
    encoder, preprocess = nn.Conv2d(3, 8, 2, 2), fastflow.Preprocess((16, 6), [0.5] * 3, [0.5] * 3)
    fastflow.Model(encoder, TWO, preprocess=preprocess, probe=True).save(tmp_path)  # 8 × 8 × 3
    images = torch.randn(2, 3, 16, 6)
    found = fastflow.load(tmp_path, encoder).encode(images).features
    torch.testing.assert_close(found, encoder(images).mean((2, 3)))


def test_an_input_of_a_fixed_size_is_found_or_asked_for(tmp_path):
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).view(-1, self[1].in_features))

    def net(pixels):
        return Viewing(nn.Conv2d(3, 1, 1), nn.Linear(pixels, 2))

    assert fastflow.Model(net(7 * 7), TWO).last_layer == "1"
    with pytest.raises(ValueError, match="input_shape="):
        fastflow.Model(net(5 * 7), TWO)
    fastflow.Model(net(5 * 7), TWO, input_shape=(3, 5, 7)).save(tmp_path)
    assert len(fastflow.sample(fastflow.load(tmp_path, net(35)), torch.randn(2, 3, 5, 7))) == 2


def test_a_network_whose_auxiliary_heads_were_left_alone_reloads(tmp_path):
    net = torchvision.models.googlenet(aux_logits=True, init_weights=False)
    net.fc = nn.Linear(1024, 2)
    model = fastflow.Model(net, TWO, preprocess=fastflow.Preprocess(64, [0.5] * 3, [0.5] * 3))
    model.save(tmp_path)
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(fastflow.load(tmp_path).encode(images), model.encode(images))
