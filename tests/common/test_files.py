"""The one way in which files are written."""

import errno
import multiprocessing
import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from fastflow.common.files import atomic, check_output, write_files

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def in_a_child(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    return process.exitcode


@pytest.mark.parametrize("before", [None, 0o600, 0o640, 0o444, 0o666])
def test_a_file_keeps_its_mode_even_if_a_library_replaces_the_draft(tmp_path, before):
    path = tmp_path / "file"
    if before:
        path.touch()
        path.chmod(before)
        os.utime(path, (0, 0))
    with atomic(path) as draft:
        assert mode(draft.parent) == 0o700 and mode(draft) == (0o600 if before else 0o644)
        safetensors.numpy.save_file({"a": np.ones(2)}, draft)
    assert mode(path) == (before or 0o644) and path.stat().st_mtime > 0
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner_and_no_other_group_gains_access(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch(0o640)
    os.chown(path, 1234, 5678)
    write_files(tmp_path, {"file": b"new"})
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "chown", lambda *_: None)
    write_files(tmp_path, {"file": b"newer"})
    assert mode(path) == 0o600


@pytest.mark.parametrize("dangling", [False, True])
def test_a_symlink_is_written_through(tmp_path, dangling):
    (tmp_path / "far").mkdir()
    if not dangling:
        (tmp_path / "far/target").write_text("old")
    (tmp_path / "middle").symlink_to("far/target")
    (tmp_path / "link").symlink_to("middle")
    write_files(tmp_path, {"link": b"new"})
    assert (tmp_path / "link").is_symlink() and (tmp_path / "far/target").read_text() == "new"


def test_a_new_version_clears_the_drafts_of_others_and_takes_their_mode(tmp_path):
    old, killed, new = (f"weights-{digit * 16}.bin" for digit in "abc")
    (tmp_path / old).touch(0o600)
    (tmp_path / ".other.01234567.part").touch()

    def die():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        write_files(tmp_path, {killed: b"1", "config [1]": b"2"})

    assert in_a_child(die) == -signal.SIGKILL
    assert len(list(tmp_path.glob(".*.part"))) == 3
    write_files(tmp_path, {new: b"1", "config [1]": b"2"})
    assert [path.name for path in tmp_path.glob(".*")] == [".other.01234567.part"]
    assert mode(tmp_path / new) == 0o600


def test_a_live_writers_draft_stays(tmp_path):
    with atomic(tmp_path / "file") as draft:
        draft.write_text("slow")
        write_files(tmp_path, {"file": b"same process"})
        assert in_a_child(lambda: write_files(tmp_path, {"file": b"another"})) == 0
    assert (tmp_path / "file").read_text() == "slow"


def test_many_writers_all_succeed(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: write_files(tmp_path, {"file": bytes([i]) * 99}), range(200)))
    assert len(set((tmp_path / "file").read_bytes())) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_full_disk_names_the_file_and_changes_nothing(tmp_path):
    write_files(tmp_path, {"large": b"old", "small": b"old"})

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(OSError) as caught:
            write_files(tmp_path, {"large": bytes(101), "small": b"new"})
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "large"))

    assert in_a_child(fill) == 0
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


@pytest.mark.parametrize("name", ["pipe", "link", "folder"])
def test_only_a_regular_file_is_replaced(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    (tmp_path / "folder").mkdir()
    with pytest.raises(FileExistsError, match="name a file to write"):
        write_files(tmp_path, {name: b"new"})
    assert (tmp_path / "link").is_fifo()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_refused_under_any_name(tmp_path, link):
    (source := tmp_path / "source").touch()
    link(source, tmp_path / "alias")
    with pytest.raises(ValueError, match="also an input"):
        check_output(tmp_path / "alias", inputs=[tmp_path / "missing", source])


def test_a_file_that_appears_meanwhile_is_kept_and_a_long_name_works(tmp_path):
    path = tmp_path / ("é" * 127)
    with pytest.raises(FileExistsError, match="overwrite"), atomic(path, overwrite=False):
        path.write_text("first")
    assert path.read_text() == "first"
