"""A model whose reader has taps gives one answer by every route."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm.utils
import torch
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastflow
from fastflow.cli.main import main
from fastflow.common.onnx import open_session
from fastflow.engines import native
from fastflow.engines.runner import Runner
from fastflow.head.reader import Reader, Tap
from fastflow.inference.encoded import taps_of
from fastflow.operators import sample_head
from fastflow.training import budget
from tests.heads import randomise

CLASSES = {"side": ["left", "right"]}
PREPROCESS = fastflow.Preprocess(20, [0.5] * 3, [0.25] * 3)
QUICK = {"steps": 1, "augment": "none", "progress": False}


class Blind(nn.Module):
    """It averages over the image, and so cannot tell where anything is."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.BatchNorm2d(8), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(8, 8, 2, 2), nn.ReLU())
        self.fc = nn.Linear(8, 2)

    def forward(self, x):
        return self.fc(self.second(self.first(x)).mean(dim=(2, 3)))


def sides(count, seed):
    """One side is brighter."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    light = torch.eye(2)[labels].repeat_interleave(10, dim=1)[:, None, None]
    light = (
        light * 30 + torch.randn(count, 1, 1, 2, generator=generator).repeat_interleave(10, 3) * 9
    )
    pixels = 100 + light + 20 * torch.randn(count, 3, 20, 20, generator=generator)
    return list(zip(pixels.clamp(0, 255).byte(), labels.tolist(), strict=True))


TRAIN, VAL, TEST = sides(200, 0), sides(100, 1), sides(60, 2)
IMAGES, TRUTH = torch.stack([image for image, _ in TEST]), torch.arange(60) % 2


def new_model(**options):
    torch.manual_seed(0)
    return fastflow.Model(Blind().eval(), CLASSES, preprocess=PREPROCESS, **options)


def right(model):
    return (fastflow.sample(model, IMAGES).labels == TRUTH).float().mean()


@pytest.fixture(scope="module")
def fitted():
    fastflow.fit(model := new_model(), TRAIN, VAL, **QUICK)
    assert model.head.taps and right(model) > 0.9
    return model


@pytest.fixture(params=["skipped", "with a UNet"])
def model(fitted, request):
    own = copy.deepcopy(fitted)
    if request.param != "skipped":
        reader, own.head.reader = own.head.reader, None
        randomise(own).head.temperature.copy_(fitted.head.temperature)
        own.head.reader = reader
    return own


def exact(model, images=IMAGES):
    return fastflow.sample(model, images, backend="torch", precision="float32").probs


def close(found, expected, atol=1e-4):
    torch.testing.assert_close(torch.as_tensor(found).float(), expected, rtol=0, atol=atol)


def test_calls_in_python(model):
    expected, batch = exact(model), model.prepare(IMAGES)
    encoded = model.encode(batch)
    close(fastflow.sample_features(model, *encoded).probs, expected, 1e-3)
    close(sample_head(model.head, *encoded, 100, "single", None, 0)[0], expected, 1e-3)
    close(model(IMAGES).exp(), expected, 1e-3)
    close(model(*encoded).exp(), expected, 1e-3)
    paths = fastflow.trajectories(model, IMAGES[:3], 5, steps=4)
    draws = fastflow.sample(model, IMAGES[:3], 5, solver="heun", steps=4, backend="torch").draws
    close(paths.states[:, :, -1], draws, 1e-3)
    with pytest.raises(ValueError, match=r"also reads .*model\.encode"):
        fastflow.sample_features(model, encoded.features[:, :8], encoded.logits)


def test_gradients_reach_the_reader_and_the_tapped_layers(model):
    nn.functional.nll_loss(model.train()(model.prepare(IMAGES)), TRUTH).backward()
    assert model.head.reader.weights[0].grad.any() and model.classifier.first[0].weight.grad.any()


def test_compiled_and_exported_by_torch(fitted):
    model, batch = copy.deepcopy(fitted).eval(), fitted.prepare(IMAGES[:4])
    with torch.no_grad():
        close(torch.compile(model, fullgraph=True, backend="eager")(batch), model(batch))
        close(torch.export.export(model, (batch,)).module()(batch), model(batch))


def test_engines_and_int8(model, monkeypatch):
    expected = exact(model)
    assert fastflow.optimize(model) == "native"
    close(fastflow.sample(model, IMAGES).probs, expected, 1e-3)
    monkeypatch.setattr(native, "precisions", lambda: ("float32", "half"))  # so the graph runs
    fastflow.quantize(model, VAL, progress=False)
    close(fastflow.sample(model, IMAGES, precision="int8").probs, expected, 0.05)
    pixels = torch.stack([image for image, _ in VAL])
    narrow, wide = (Runner(model, 100, kind)(pixels).features for kind in ("int8", "float32"))
    assert (narrow - wide).mean(dim=0).abs().max() < 1e-5 < (narrow - wide).abs().mean()


@pytest.mark.parametrize("head_only", [False, True])
def test_onnx(model, tmp_path, head_only):
    fastflow.export(model, tmp_path / "m.onnx", head_only=head_only, images=IMAGES[:5])
    encoded = model.encode(model.prepare(IMAGES))._asdict() if head_only else {"images": IMAGES}
    session = open_session((tmp_path / "m.onnx").read_bytes(), 1)
    feeds = {name: tensor.detach().numpy() for name, tensor in encoded.items()}
    close(session.run(["probs"], feeds)[0], exact(model))


def test_copies_and_files(model, tmp_path):
    fastflow.calibrate(model, VAL, progress=False)
    model.save(tmp_path)
    blank, loaded = new_model(), fastflow.load(tmp_path, Blind())
    blank.load_state_dict(model.state_dict())
    for twin in (loaded, blank, pickle.loads(pickle.dumps(model))):
        assert torch.equal(exact(twin), exact(model))
    assert fastflow.sample(loaded, IMAGES).accepted.any()
    assert model.head.reading in (tmp_path / "README.md").read_text()
    loaded.load_state_dict(loaded.classifier.state_dict(prefix="classifier."), strict=False)
    assert loaded.head.reader is not None
    loaded.load_state_dict({k: t.bfloat16() for k, t in model.state_dict().items()})
    assert loaded.head.taps == model.head.taps
    loaded.load_state_dict(new_model().state_dict())
    assert loaded.head.reader is None
    close(exact(copy.deepcopy(model).double()), exact(model))


def test_an_edit_of_the_reader_is_followed_and_voids_the_threshold(model):
    fastflow.calibrate(model, VAL, progress=False)
    fastflow.sample(model, IMAGES)
    model.head.reader.biases[-1].data[0] += 1
    close(fastflow.sample(model, IMAGES).probs, model(IMAGES).exp(), 1e-3)
    with pytest.raises(ValueError, match="weights have changed"):
        fastflow.sample(model, IMAGES).accepted  # noqa: B018


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [(0, "gone", "no layer 'gone'"), (4, 10**6, "cannot be read"), (3, 10**9, "do not fit")],
)
def test_a_damaged_tap_is_refused(fitted, tmp_path, field, value, message):
    model, taps = copy.deepcopy(fitted), [list(tap) for tap in fitted.head.reader_taps]
    taps[0][field] = value
    model.head.reader.taps = [Tap(*fields) for fields in taps]
    model.save(tmp_path)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        fastflow.load(tmp_path, Blind())


def test_the_reports_classifier_is_the_uncorrected_one(fitted):
    report = fastflow.evaluate(fitted, TEST, resamples=2, progress=False)
    scores = report.summary.set_index("system").accuracy
    own = (fitted.classifier(fitted.prepare(IMAGES)).argmax(dim=1) == TRUTH).float().mean()
    assert scores["classifier"] == pytest.approx(own.item()) and own < 0.7
    assert scores["head"] == pytest.approx(right(fitted).item())
    assert report.about["reader"] == fitted.head.reading


def test_predict(fitted, tmp_path):
    for i, image in enumerate(IMAGES[:4]):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"{i}.png")
    (tmp_path / "4.png").write_text("not an image")
    out = io.StringIO()
    assert len(fastflow.predict(fitted, tmp_path, out, progress=False)) == 1
    table = pd.read_csv(io.StringIO(out.getvalue()))
    close(table[["p_left", "p_right"]].to_numpy()[:4].copy(), exact(fitted, IMAGES[:4]), 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"linear_probe": True},
        {"finetune": "full"},
        {"finetune": "lora"},
        {"train_classifier": True},
    ],
    ids=str,
)
def test_a_classifier_that_changes_gets_a_new_reader(fitted, options):
    model = copy.deepcopy(fitted)
    model.head.reader.scale.neg_()
    epochs = {"classifier_epochs": 1} if "train_classifier" in options else {}
    report = fastflow.fit(model, TRAIN, VAL, **QUICK, **options, **epochs)
    assert report.improved and report.reader == model.head.reading and right(model) > 0.9


@pytest.mark.filterwarnings("ignore:training the head did not lower")
@pytest.mark.parametrize("taps", ["auto", [], None])
def test_a_refit_keeps_the_earlier_reader_only_if_it_may(fitted, taps):
    model = copy.deepcopy(fitted)
    model.taps = taps
    assert not fastflow.fit(model, sides(4, 3), VAL, **QUICK).improved
    assert model.head.reader_taps == (fitted.head.reader_taps if taps else ())
    assert torch.equal(exact(model), exact(fitted)) == bool(taps)


@pytest.mark.filterwarnings("ignore:training the head did not lower")
@pytest.mark.parametrize(
    ("options", "layers"),
    [({"taps": ["second"]}, ["second"]), ({"taps": None}, []), ({"anchored": False}, [])],
)
def test_only_what_is_asked_for_is_read(options, layers):
    fastflow.fit(model := new_model(**options), TRAIN, VAL, **QUICK)
    assert [tap.layer for tap in model.head.taps] == layers * 2  # the reader, and familiarity
    assert (right(model) > 0.9) == bool(layers) == (model.head.reader is not None)


def test_a_checkpoint_holds_the_taps(fitted, tmp_path, monkeypatch):
    fastflow.fit(new_model(), TRAIN, VAL, checkpoint_dir=tmp_path, **QUICK)
    cached = safetensors.torch.load_file(tmp_path / "head.safetensors")["train/pooled"]
    assert cached.dtype is torch.bfloat16
    monkeypatch.setattr(budget, "ALL_TAP_VALUES", 0)  # they are the file's, whatever would fit now
    fastflow.fit(model := new_model(), TRAIN, VAL, checkpoint_dir=tmp_path, **QUICK)
    close(exact(model), exact(fitted))
    with pytest.raises(ValueError, match="other taps"):
        fastflow.fit(new_model(taps=["first"]), TRAIN, VAL, checkpoint_dir=tmp_path, **QUICK)


def test_a_transformers_taps_in_the_engine_and_at_another_size():
    small = {"embed_dim": 16, "depth": 4, "num_heads": 2, "patch_size": 4, "img_size": 20}
    net = timm.create_model("test_vit", num_classes=2, dynamic_img_size=True, **small)
    model = fastflow.Model(net, CLASSES, preprocess=PREPROCESS)
    taps = [tap._replace(grid=1 + i % 2) for i, tap in enumerate(taps_of(model, None))]
    model.head.reader = reader = Reader(16, taps, 2, hidden=3)
    for tensor in (*reader.parameters(), reader.scale):
        tensor.data.normal_(std=0.5)
    expected = exact(model)
    assert fastflow.optimize(model) == "native" and expected.std(dim=0).min() > 1e-3
    close(fastflow.sample(model, IMAGES).probs, expected)
    assert fastflow.sample(model, torch.randn(2, 3, 32, 16)).probs.isfinite().all()


@pytest.mark.parametrize(
    ("flags", "line"), [(["--taps", "layer1"], "layer1 ("), (["--no-reader"], "none")]
)
def test_the_command_says_what_it_kept(tmp_path, capsys, flags, line):
    for i, (image, label) in enumerate(TRAIN):
        (folder := tmp_path / "data" / CLASSES["side"][label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.moveaxis(image.numpy(), 0, 2)).save(folder / f"{i}.png")
    train = [
        "train",
        tmp_path / "data",
        "--backbone",
        "test_resnet",
        "--from-scratch",
        "--size",
        20,
    ]
    rest = ["--epochs", 1, "--augment", "none", "--head-steps", 1, "--out", tmp_path / "m", *flags]
    assert main(list(map(str, train + rest))) == 0
    assert line in capsys.readouterr().out.partition("reader: ")[2].splitlines()[0]
    assert fastflow.load(tmp_path / "m").taps == (flags[1:] or None)


@pytest.mark.parametrize("habit", ["checkpoints", "drops layers"])
def test_a_classifier_with_other_habits_in_training(fitted, habit):
    class Other(Blind):
        def forward(self, x):
            if habit == "checkpoints":
                x = checkpoint(lambda x: self.second(self.first(x)), x, use_reentrant=False)
                return self.fc(x.mean(dim=(2, 3)))
            return self.fc(x.new_ones(len(x), 8)) if self.training else super().forward(x)

    model = fastflow.Model(Other(), CLASSES, preprocess=PREPROCESS)
    model.load_state_dict(fitted.state_dict())
    loss = nn.functional.nll_loss(model.train()(model.prepare(IMAGES)), TRUTH)
    loss.backward()
    assert (loss < 0.4) == (habit == "checkpoints") and model.head.reader.biases[0].grad.any()


def test_a_moving_average_of_the_state_can_be_saved(fitted, tmp_path):
    average = timm.utils.ModelEmaV2(fitted, 0.9999)
    average.update(fitted)
    average.module.save(tmp_path)
    close(exact(fastflow.load(tmp_path, Blind())), exact(fitted))


def test_taps_inside_a_compiled_part_load_without_it(tmp_path):
    net = Blind().eval()
    net.first = torch.compile(net.first, backend="eager")
    model = fastflow.Model(net, CLASSES, preprocess=PREPROCESS, taps=["first.2"])
    fastflow.fit(model, TRAIN, VAL, **QUICK)
    model.save(tmp_path)
    assert model.head.taps and right(fastflow.load(tmp_path, Blind())) == right(model)


@pytest.mark.filterwarnings("ignore:training the head did not lower")
@pytest.mark.parametrize("labels", [lambda z: z[:, 0] > z[:, 0].median(), lambda z: z[:, 0] > -99])
def test_fit_features_keeps_the_width_that_it_was_given(fitted, labels):
    model, sets = copy.deepcopy(fitted), []
    for pairs in (TRAIN, VAL):
        features = model.encode(model.prepare(torch.stack([x for x, _ in pairs]))).features.detach()
        truth = labels(features).long() ^ (torch.arange(len(pairs)) % 7 == 0)
        sets.append((features, torch.zeros(len(pairs), 2), truth))
    assert fastflow.fit_features(model, *sets, steps=1, progress=False).improved
    assert model.head.reader_taps == fitted.head.reader_taps
