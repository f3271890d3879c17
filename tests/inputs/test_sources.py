"""Images as uploads hold them, and how results and errors name them."""

import base64
import io
import os
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import fastflow
from fastflow.inputs.images import decode_files, list_images, read_batch
from tests.inputs.test_images import picture
from tests.models import PREPROCESS, tiny_model


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


DATA = encoded(picture())


class Body:
    """A request's body, which can only be read on."""

    def __init__(self, data):
        self.read = io.BytesIO(data).read


def pipe(data):
    out, into = os.pipe()
    os.write(into, data)
    os.close(into)
    return os.fdopen(out, "rb")


def test_every_source_gives_the_files_answer_each_time(tmp_path):
    model, path = tiny_model().eval(), tmp_path / "a.png"
    path.write_bytes(DATA)
    expected, logs = fastflow.sample(model, path).draws, model(path)
    with path.open("rb") as file, tempfile.SpooledTemporaryFile() as spool, pipe(DATA) as piped:
        file.read(9)
        spool.write(DATA)
        sources = [DATA, bytearray(DATA), memoryview(DATA), io.BytesIO(DATA), file, spool, piped]
        sources += [Body(DATA), SimpleNamespace(read=None, file=spool, filename="b.png")]
        sources += [{"bytes": DATA, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
        for source in sources:
            for images in (source, [source], pd.Series([source])):
                assert torch.equal(fastflow.sample(model, images).draws, expected)
            assert torch.equal(model(source), logs)
        assert (file.tell(), spool.tell()) == (9, len(DATA))


def test_a_stream_listed_many_times_is_read_whole_on_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with tempfile.TemporaryFile() as file:
        file.write(DATA)
        pixels = read_batch([file, Body(DATA)] * 50, PREPROCESS)
    assert (pixels == read_batch([picture()], PREPROCESS)).all()


@pytest.mark.parametrize(
    "form, load",
    [
        (Body, list),
        (bytes, lambda pairs: DataLoader(pairs, 3)),
        (lambda data: {"bytes": data, "path": "a.png"}, lambda pairs: DataLoader(pairs, 3)),
    ],
)
def test_labelled_uploads(form, load):
    model, images = tiny_model(), [picture(20 + i) for i in range(8)]

    def thresholds(data):
        fastflow.calibrate(model, data, coverage=0.5, progress=False)
        return model.calibration.thresholds

    uploads = load([(form(encoded(image)), i % 2) for i, image in enumerate(images)])
    expected = thresholds([(image, i % 2) for i, image in enumerate(images)])
    assert thresholds(uploads) == thresholds(uploads) == expected


def test_a_bad_upload_is_named_and_spares_the_others():
    closed = io.BytesIO(DATA)
    closed.close()
    items = [b"", io.StringIO("a"), closed, {"bytes": DATA[:99], "path": "cut.png"}, DATA]
    pixels, errors = decode_files(items, PREPROCESS)
    assert len(pixels) == 1 and errors.pop() is None
    for error, part in zip(errors, ["0 bytes", '"rb"', "closed", "cut.png"], strict=True):
        assert part in error


def written_out():
    for data in (DATA, encoded(picture(), "JPEG"), encoded(picture(1, 1), "GIF")):
        text = base64.b64encode(data).decode()
        uri = f"data:image/png;base64,{text}"
        yield from (text, uri, Path(text), {"path": uri}, text.encode(), io.StringIO(text))
        yield from (base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode())
        yield from (str(data), data.decode("latin"), data.hex(), (data, 0), data[3:])
    yield from (np.asarray(picture()).tolist(), {"image": DATA}, b"P6 secretsecretsecret")


@pytest.mark.parametrize("item", list(written_out()), ids=lambda item: type(item).__name__)
def test_errors_never_echo_an_image(item):
    model, text = tiny_model(), repr(item)
    pieces = [text[i : i + 10] for i in range(22, min(len(text) - 12, 400))] + ["secret"]
    for images in ([item], item)[: 1 if isinstance(item, tuple) else 2]:
        with pytest.raises((ValueError, TypeError)) as caught:
            fastflow.sample(model, images)
        said = "".join(traceback.format_exception(caught.value))
        assert caught.value.__context__ is None and len(str(caught.value)) < 250
        assert not any(piece in said for piece in pieces)


@pytest.mark.parametrize("name", ["0f" * 32, "no/such/folder/" * 5, "x" * 200 + ".jpg"])
def test_a_long_missing_path_is_still_named(tmp_path, name):
    with pytest.raises(ValueError, match=name.rstrip("/")):
        fastflow.sample(tiny_model(), tmp_path / name)


def test_a_result_says_which_row_is_which_file(tmp_path):
    model = fastflow.Model(
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 4)),
        {"age": ["young", "old"], "hat": ["no", "yes"]},
        preprocess=PREPROCESS,
    )
    names = [str(tmp_path / name) for name in ("a.png", "b.mpo")]
    picture().save(names[0])
    picture().save(names[1], save_all=True, append_images=[picture()])
    result = fastflow.sample(model, tmp_path)
    for own in (result, result["age"]):
        assert own.files == names == own.to_pandas().iloc[:, 0].tolist()
        assert list(own.to_pandas()) == ["file", *own.columns()]
    with Path(names[0]).open("rb") as file:
        mixed = [file, DATA, {"bytes": DATA, "path": "c.png"}, picture()]
        assert fastflow.sample(model, mixed).files == [names[0], None, "c.png", None]
    for unnamed in (DATA, [picture()], np.asarray(picture())):
        result = fastflow.sample(model, unnamed)
        assert result.files is None and "file" not in result.to_pandas()


def test_images_that_a_folder_leaves_out_are_named(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.png", "1234", "sub/b.png_large", ".hidden"):
        (tmp_path / name).write_bytes(DATA)
    for name in ("c.CR2", "README", "labels.csv", "Thumbs.db"):
        (tmp_path / name).write_text("BMI,age")
    os.mkfifo(tmp_path / "pipe")
    with pytest.warns(UserWarning, match="3 images .* '1234', 'c.CR2', 'sub/b.png_large'") as said:
        assert list_images(tmp_path) == [tmp_path / "a.png"]
    assert len(said) == 1
