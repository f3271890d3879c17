"""Loading through the real huggingface_hub, from a small hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

import fastflow
from fastflow.cli.main import main
from fastflow.model.backbones import create_model
from tests.heads import random_model

COMMITS = {"old": "a" * 40, "main": "b" * 40}


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Serves me/model, and lists the files that are asked for. The working folder is empty."""
    for classes, commit in enumerate(COMMITS.values(), 2):
        random_model((classes,), 9).save(tmp_path / commit)
        (tmp_path / commit / "model.py").write_text("raise SystemExit")
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.partition("/resolve/")
            revision, _, name = rest.partition("/")
            commit = COMMITS.get(revision, revision)
            found = repository == "/me/model" and (tmp_path / commit / name).is_file()
            data = (tmp_path / commit / name).read_bytes() if found else b""
            if name:
                asked.append((self.command, revision, name))
            self.send_response(200 if found else 404)
            self.send_header(
                "X-Repo-Commit" if found else "X-Error-Code", commit if found else "RepoNotFound"
            )
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    assert huggingface_hub.hf_hub_url("me/model", "config.json").startswith(address)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield asked
    server.shutdown()
    server.server_close()


def test_a_model_comes_from_one_commit_and_then_from_the_cache(requests, monkeypatch):
    assert len(fastflow.load("hf://me/model").classes) == 3
    config, weights = (request[1:] for request in requests if request[0] == "GET")
    assert config[1] == "config.json" and weights[0] == COMMITS["main"]
    assert not any(name == "model.py" for *_, name in requests)
    assert len(fastflow.load(Path("hf://me/model"), revision="old").classes) == 2
    requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(fastflow.load("hf://me/model").classes) == 3 and not requests


def test_a_bare_id_needs_a_revision_or_an_earlier_download(requests):
    with pytest.raises(FileNotFoundError, match=r"no folder me/model\. For the Hub, give hf://me/"):
        fastflow.load("me/model")
    assert not requests
    assert len(fastflow.load("me/model", revision="old").classes) == 2
    with pytest.warns(UserWarning, match=r"no folder me/model, so this is the model .* the Hub"):
        assert len(fastflow.load("me/model").classes) == 3


@pytest.mark.parametrize(
    "command",
    [
        "predict me/model {photos}/val",
        "calibrate me/model {photos}/val --out m",
        "quantize me/model {photos}/val --out m",
        "evaluate me/model {photos}/val",
        "evaluate me/model.csv --label colour",
        "export me/model --out m.onnx",
        "trajectories me/model --image {photos}/val/red/1.png --out m.png",
        "train {photos}/train --backbone me/model --out m",
        "train {photos}/train --backbone me/model.onnx --out m",
        "train {photos}/train --val {photos}/val --weights me/model --classes blue red --out m",
    ],
)
def test_no_command_sends_a_missing_path_to_the_hub(requests, photos, capsys, command):
    assert main(command.format(photos=photos).split()) == 1
    assert "me/model" in capsys.readouterr().err and not requests


@pytest.mark.parametrize(
    "backbone, message",
    [
        ("resnet18.pth", "names a file"),
        (Path("resnet18"), "no folder resnet18"),
        ("runs", "no config.json"),
        ("runs/resnet18", "no folder runs/resnet18"),
    ],
)
def test_a_path_is_not_taken_for_a_librarys_backbone(requests, backbone, message):
    Path("runs").mkdir()
    with pytest.raises((OSError, ValueError), match=message):
        create_model(backbone, ["a", "b"])
    assert not requests


def test_an_unknown_id_is_named(requests):
    with pytest.raises(FileNotFoundError, match=r"Hub gave no config\.json for me/other"):
        fastflow.load("hf://me/other")


@pytest.mark.parametrize(
    "given, message",
    [
        ("runs/typo", "no folder runs/typo. For the Hub, give hf://runs/typo"),
        ("rusn/best", "there is runs/best"),
        (Path("me/model"), "no folder me/model"),
        *(
            (name, "no folder")
            for name in ("model", "./me/model", "/me/model", "me/model/", "a/b/c")
        ),
        ("runs/best/config.json", "is a file"),
        ("runs", "not a saved model"),
    ],
)
def test_a_mistyped_path_is_not_looked_up(requests, given, message):
    random_model((2,), 9).save("runs/best")
    with pytest.raises(OSError, match=message):
        fastflow.load(given)
    assert not requests


def test_a_folder_wins_over_the_hub(requests):
    random_model((5,), 9).save("me/model")
    assert len(fastflow.load("me/model").classes) == 5 and not requests
    assert len(fastflow.load("hf://me/model").classes) == 3
    with pytest.raises(ValueError, match="no revisions"):
        fastflow.load("me/model", revision="old")


def test_a_file_over_the_limit_is_not_downloaded(requests, monkeypatch):
    monkeypatch.setattr("fastflow.model.format.MAX_WEIGHTS_BYTES", 1000)
    with pytest.raises(ValueError, match="the limit is 1,000"):
        fastflow.load("hf://me/model")
    assert [name for verb, _, name in requests if verb == "GET"] == ["config.json"]


def test_a_cached_config_lets_no_larger_one_past_the_limit(requests, monkeypatch, tmp_path):
    fastflow.load("hf://me/model")
    (tmp_path / COMMITS["old"] / "config.json").write_bytes(b" " * (2**22 + 1))
    monkeypatch.setitem(COMMITS, "main", COMMITS["old"])
    requests.clear()
    with pytest.raises(ValueError, match="the limit is 4,194,304"):
        fastflow.load("hf://me/model")
    assert {verb for verb, *_ in requests} == {"HEAD"}


def test_the_hub_can_read_the_card(tmp_path):
    random_model((2,), 9).save(tmp_path)
    assert huggingface_hub.ModelCard.load(tmp_path / "README.md").data.library_name == "fastflow"
