"""timm, torchvision and transformers models, with their own preprocessing and class names."""

import json

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

import fastflow
from fastflow.classifier.preprocessing import from_transformers
from fastflow.cli.main import main
from fastflow.inputs.images import read_batch
from tests.models import PREPROCESS, TinyNet

pytestmark = pytest.mark.filterwarnings("ignore:training the head did not lower")

# At 256 px, the margins of a 224 px crop are 32 and 119, which the libraries split differently.
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 402, 3), np.uint8))
QUICK = {"steps": 5, "views": 1, "progress": False}


def pixels(model):
    return model.prepare(read_batch([PICTURE], model.preprocess))


def small_vit(kind, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        num_hidden_layers=1, image_size=16, patch_size=8, **sizes, **options
    )
    return kind(config)


def headless_resnet():
    network = torchvision.models.resnet18()
    network.fc = nn.Identity()
    return network


@torch.no_grad()
def test_a_published_timm_model():
    classifier = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(classifier))(PICTURE)
    model = fastflow.Model(classifier)
    torch.testing.assert_close(pixels(model)[0], theirs)
    torch.testing.assert_close(
        model(PICTURE), classifier(theirs[None]).log_softmax(1), rtol=0, atol=1e-4
    )
    assert [model.classes[i] for i in (1, 134, 517)] == [
        "goldfish, Carassius auratus",
        "crane (134)",
        "crane (517)",
    ]


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
@torch.no_grad()
def test_a_published_transformers_model(name):
    classifier = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    theirs = processor(PICTURE, return_tensors="pt").pixel_values
    model = fastflow.Model(classifier)
    torch.testing.assert_close(pixels(model), theirs)
    expected = classifier(theirs).logits.log_softmax(dim=1)
    torch.testing.assert_close(model(PICTURE), expected, rtol=0, atol=1e-4)
    assert model.classes[1] == classifier.config.id2label[1] and model.classes[134] == "crane (134)"


@torch.no_grad()
def test_a_published_encoder(tmp_path):
    name = "facebook/dinov2-small"
    encoder = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    theirs = encoder(**processor(PICTURE, return_tensors="pt")).pooler_output
    fastflow.Model(encoder, ["a", "b"]).save(tmp_path)
    model = fastflow.load(tmp_path)
    torch.testing.assert_close(model.encode(pixels(model))[0], theirs, rtol=0, atol=1e-4)


def test_torchvision_weights_give_the_preprocessing_and_the_names():
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    model = fastflow.Model(torchvision.models.squeezenet1_1(), preprocess=weights)
    torch.testing.assert_close(pixels(model)[0], weights.transforms()(PICTURE))
    assert model.classes[:2] == ["tench", "goldfish"]


@pytest.mark.parametrize(
    "kind, options",
    [
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("DeiT", {}),
        ("CLIP", {}),
        ("Levit", {}),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"do_normalize": False}),
    ],
)
def test_image_processors(kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    found = from_transformers(processor)
    theirs = processor(PICTURE, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(
        found.normalise(read_batch([PICTURE], found))[0], theirs, rtol=1e-5, atol=1e-4
    )


def test_a_processor_that_does_more_is_refused():
    with pytest.raises(ValueError, match="cannot carry what MobileViTImageProcessor"):
        fastflow.Model(TinyNet(), ["a", "b"], preprocess=transformers.MobileViTImageProcessor())


@pytest.mark.parametrize(
    "build",
    [
        TinyNet,
        lambda: timm.create_model("test_resnet", num_classes=2),
        lambda: timm.create_model("test_resnet", num_classes=0),
        lambda: small_vit(transformers.ViTForImageClassification),
        lambda: small_vit(
            transformers.ViTForImageClassification,
            id2label={0: "hat", 1: "tie"},
            problem_type="multi_label_classification",
        ),
    ],
)
def test_class_names_are_never_guessed(build):
    with pytest.raises(ValueError, match="pass classes="):
        fastflow.Model(build())


def test_a_transformers_classifier_reloads_unaided(tmp_path):
    classifier = small_vit(transformers.ViTForImageClassification, id2label={1: "b", 0: "a"})
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model = fastflow.Model(classifier, preprocess=processor).eval()
    model.save(tmp_path)
    loaded = fastflow.load(tmp_path)
    assert (loaded.classes, loaded.preprocess) == (["a", "b"], model.preprocess)
    assert torch.equal(loaded(PICTURE), model(PICTURE))


ENCODERS = {
    "timm": lambda: timm.create_model("test_resnet", num_classes=0),
    "torchvision": headless_resnet,
    "transformers": lambda: small_vit(transformers.ViTModel),
    "custom": lambda: TinyNet().body,
}


@pytest.mark.parametrize(
    "name, finetune", [*((name, None) for name in ENCODERS), ("transformers", "full")]
)
def test_a_probe_supplies_an_encoders_logits(photos, tmp_path, name, finetune):
    encoder, custom = ENCODERS[name](), name == "custom"
    before = {key: tensor.clone() for key, tensor in encoder.state_dict().items()}
    model = fastflow.Model(encoder, ["blue", "red"], preprocess=PREPROCESS, probe=custom or None)
    fastflow.fit(model, photos / "train", photos / "val", finetune=finetune, **QUICK)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    model.save(tmp_path)
    loaded = fastflow.load(tmp_path, ENCODERS[name]() if custom else None)
    result = fastflow.sample(loaded, photos / "val")
    assert result.labels.tolist() == [0] * 12 + [1] * 12 and result.confidence.mean() > 0.8
    assert torch.equal(result.probs, fastflow.sample(model, photos / "val").probs)


def train(photos, out, backbone, *options):
    data = [photos / "train", "--val", photos / "val", "--head-steps", 2, "--quiet"]
    assert (
        main(list(map(str, ["train", *data, "--backbone", backbone, *options, "--out", out]))) == 0
    )
    return fastflow.load(out)


def test_the_command_takes_a_transformers_folder(photos, tmp_path):
    source, encoder = tmp_path / "vit", small_vit(transformers.ViTModel)
    encoder.save_pretrained(source)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(source)
    model = train(photos, tmp_path / "probed", source, "--linear-probe")
    assert fastflow.sample(model, photos / "val").labels.tolist() == [0] * 12 + [1] * 12
    assert torch.equal(model.classifier.vit.embeddings.cls_token, encoder.embeddings.cls_token)

    model.classifier.save_pretrained(tmp_path / "own")
    given = ["--weights", tmp_path / "own/model.safetensors", "--classes", "blue", "red"]
    again = train(photos, tmp_path / "headed", source, *given)
    torch.testing.assert_close(again.classifier.state_dict(), model.classifier.state_dict())


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "squeezenet1_1"])
def test_the_command_takes_a_torchvision_model(photos, tmp_path, name):
    options = ["--from-scratch", "--epochs", 1, "--size", 28, "--augment", "none"]
    model = train(photos, tmp_path, f"torchvision:{name}", *options)
    assert (model.preprocess.size, model.preprocess.resize) == ((28, 28), 32)
    assert json.loads((tmp_path / "config.json").read_text())["classifier"]["name"] == name
