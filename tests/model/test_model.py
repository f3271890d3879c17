"""Wrapping classifiers."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

import fastflow
from tests.models import PREPROCESS, TinyNet

CLASSIFIERS = {
    "timm resnet": (lambda: timm.create_model("test_resnet", num_classes=3), 96),
    "timm vit": (lambda: timm.create_model("test_vit", num_classes=3), 64),
    "timm mobilenetv4": (lambda: timm.create_model("mobilenetv4_conv_small", num_classes=3), 1280),
    "torchvision resnet": (lambda: torchvision.models.resnet18(num_classes=3), 512),
    "torchvision squeezenet": (lambda: torchvision.models.squeezenet1_1(num_classes=3), 512),
    "plain": (lambda: TinyNet(3), 12),
    "one layer": (
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3)),
        12,
    ),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_new_model_answers_as_its_classifier_does(name):
    build, width = CLASSIFIERS[name]
    classifier, images = build(), torch.randn(2, 3, 160, 160)
    model = fastflow.Model(classifier, ["a", "b", "c"])
    assert model.head.feature_width == width
    probs = fastflow.sample(model, images).probs
    torch.testing.assert_close(probs, classifier.eval()(images).softmax(dim=1).detach())


def test_the_features_are_what_the_last_layer_reads():
    classifier = TinyNet()
    features, logits = fastflow.Model(classifier, ["a", "b"]).encode(torch.randn(4, 3, 16, 16))
    torch.testing.assert_close(classifier.fc(features), logits)


@pytest.mark.parametrize("preprocess", [PREPROCESS, None])
def test_a_named_layer_is_pooled_and_measured(preprocess):
    classifier, images = TinyNet().eval(), torch.randn(4, 3, 16, 16)
    model = fastflow.Model(classifier, ["a", "b"], feature_layer="body.1", preprocess=preprocess)
    assert model.head.feature_width == 12 and len(fastflow.sample(model, images)) == 4
    # The ReLU after that layer works in place, and must not reach the features.
    torch.testing.assert_close(
        model.encode(images)[0], classifier.body[:2](images).mean(dim=(2, 3))
    )


@pytest.mark.filterwarnings("ignore:training the head did not lower")
def test_the_classifier_is_left_as_it_was(photos):
    classifier = TinyNet().train()
    weights = copy.deepcopy(classifier.state_dict())
    state = torch.get_rng_state()
    model = fastflow.Model(classifier, ["blue", "red"], preprocess=PREPROCESS)
    fastflow.fit(model, photos / "train", photos / "val", steps=20, progress=False)
    fastflow.sample(model, photos / "val")
    torch.testing.assert_close(classifier.state_dict(), weights, rtol=0, atol=0)
    assert all(module.training and not module._forward_hooks for module in classifier.modules())
    assert all(p.requires_grad and p.grad is None for p in classifier.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_layer_with_its_channels_last():
    swin = torchvision.models.SwinTransformer([4, 4], 16, [1, 1], [1, 1], [2, 2], num_classes=2)
    model = fastflow.Model(swin, ["a", "b"], preprocess=PREPROCESS, feature_layer="norm")
    assert model.head.feature_width == 32


def test_a_classifier_that_caches_its_weights_sees_new_ones():
    classifier, images = timm.create_model("levit_128s", num_classes=2), torch.randn(1, 3, 224, 224)
    model = fastflow.Model(classifier, ["a", "b"])
    with torch.no_grad():
        for parameter in classifier.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        torch.testing.assert_close(model.encode(images)[1], classifier.train().eval()(images))


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_wrappers_are_removed(wrap):
    classifier = TinyNet()
    assert fastflow.Model(wrap(classifier), ["a", "b"]).classifier is classifier


def test_a_half_precision_classifier_keeps_a_float32_state():
    classifier, images = TinyNet(), torch.randn(2, 3, 16, 16)
    expected = fastflow.sample(fastflow.Model(classifier, ["a", "b"]), images)
    result = fastflow.sample(fastflow.Model(classifier.bfloat16(), ["a", "b"]), images)
    assert result.draws.dtype == torch.float32
    torch.testing.assert_close(result.probs, expected.probs, rtol=0, atol=0.01)


def test_a_classifier_with_one_logit():
    classifier, images = TinyNet(1).eval(), torch.randn(2, 3, 16, 16)
    result = fastflow.sample(fastflow.Model(classifier, ["no", "yes"]), images)
    torch.testing.assert_close(result.probs[:, 1:], classifier(images).sigmoid().detach())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"classes": ["a", "b", "c"]}, r"it returns \[2, 2\]. Check classes="),
        ({"classes": ["a"]}, "2 to 16384 classes"),
        ({"classes": list(range(16385))}, "2 to 16384 classes"),
        ({"classes": ["a", "a"]}, "repeat 'a'"),
        ({"classes": "ab"}, "in the order of the logits"),
        ({"method": "gan"}, "unknown method"),
        ({"feature_layer": "pool"}, "no layer 'pool': it has 'body'"),
        (
            {"preprocess": fastflow.Preprocess(16, [0.5], [0.5])},
            r"fails on the \[1, 16, 16\] input",
        ),
        ({"preprocess": lambda image: image}, "cannot carry the preprocessing"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastflow.Model(TinyNet(), **{"classes": ["a", "b"]} | options)


def test_a_hidden_layer_is_not_mistaken_for_the_logits():
    classifier = nn.Sequential(nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 2))
    with pytest.raises(ValueError, match="a logit for each of the 3 classes"):
        fastflow.sample(fastflow.Model(classifier, ["a", "b", "c"]), torch.randn(2, 5))


def test_preprocessing_is_never_guessed(photos):
    model = fastflow.Model(torchvision.models.squeezenet1_1(num_classes=2), ["a", "b"])
    with pytest.raises(ValueError, match="pass preprocess="):
        fastflow.sample(model, photos / "val")


def test_a_head_alone_takes_no_images():
    with pytest.raises(ValueError, match="sample_features"):
        fastflow.sample(fastflow.Model.from_features(4, ["a", "b"]), torch.randn(1, 3, 8, 8))
