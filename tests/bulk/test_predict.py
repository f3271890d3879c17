"""Bulk prediction, and what a kill or a full disk does to it."""

import errno
import io
import multiprocessing
import os
import resource
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

import fastflow
from fastflow.bulk import answers as bulk_answers
from fastflow.bulk.journal import journal_for
from fastflow.classifier import features
from fastflow.inputs import images
from tests.engines.test_engines import wrap
from tests.models import TinyNet, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(features, "CPU_BATCH_VALUES", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


@pytest.fixture
def job(tmp_path, photos, monkeypatch):
    shutil.copytree(photos / "train", tmp_path / "in")
    (tmp_path / "in" / "blue" / "1 é,\n.jpg").touch()
    (tmp_path / "out").mkdir()
    model, asked, answers = tiny_model(), [], bulk_answers.answers
    monkeypatch.setattr(
        bulk_answers, "answers", lambda m, p, **o: asked.append(p) or answers(m, p, **o)
    )

    def run(out=tmp_path / "out" / "p.csv", **options):
        return fastflow.predict(model, tmp_path / "in", out, progress=False, **options)

    run.model, run.asked, run.out, run.folder = (
        model,
        asked,
        tmp_path / "out/p.csv",
        tmp_path / "in",
    )
    run(text := io.StringIO())
    run.expected = pd.read_csv(io.StringIO(text.getvalue()))
    return run


def in_a_child(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    return process.exitcode


def same(path, expected):
    found = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    pd.testing.assert_frame_equal(found, expected, atol=2e-4)


@pytest.mark.parametrize(("name", "workers"), [("p.csv", None), ("p.parquet", None), ("p.csv", 1)])
def test_rows_are_samples_answers_and_a_bad_image_is_named(job, name, workers):
    (failure,) = job(job.out.with_name(name), workers=workers)
    assert "1 é,\n.jpg" in failure
    same(job.out.with_name(name), job.expected)
    good = job.expected.dropna()
    assert len(good) == 65
    probs = fastflow.sample(job.model, good.file).probs
    assert probs[:, 1].tolist() == pytest.approx(good.p_red.tolist(), abs=2e-4)
    assert [path.name for path in job.out.parent.iterdir()] == [name]


@pytest.mark.parametrize("room", [0, 30, 700, 3000, 5000])
@pytest.mark.parametrize("killed", [False, True])
def test_after_a_kill_or_a_full_disk_the_old_output_stands_and_a_rerun_resumes(job, room, killed):
    job.out.write_text("earlier")

    def fail():
        # Past this size a write fails, or by the signal's default it kills, in mid-line.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            job(overwrite=True)
        except OSError as error:
            os._exit(error.errno if error.filename == str(job.out) else 0)

    assert in_a_child(fail) == (-signal.SIGXFSZ if killed else errno.EFBIG)
    assert job.out.read_text() == "earlier"
    assert len(job(overwrite=True)) == 1
    same(job.out, job.expected)
    assert len(job.asked[-1]) <= 66 - (room - 200) // 130 or room < 700
    assert list(job.out.parent.iterdir()) == [job.out]


def kill_at_the_end(job):
    def work():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        job()

    assert in_a_child(work) == -signal.SIGKILL
    assert not job.out.exists()


def test_a_rerun_redoes_only_what_failed_or_changed(job):
    kill_at_the_end(job)
    Image.new("RGB", (20, 20), "red").save(job.folder / "blue" / "0.png")
    job()
    assert [Path(path).name for path in job.asked[-1]] == ["0.png", "1 é,\n.jpg"]
    assert pd.read_csv(job.out).p_red[0] != pytest.approx(job.expected.p_red[0], abs=1e-3)
    assert list(job.out.parent.iterdir()) == [job.out]


@pytest.mark.parametrize("change", ["weights", "options", "layer", "hook", "code", "decoding"])
def test_another_job_does_not_take_up_the_rows(job, change, monkeypatch):
    kill_at_the_end(job)
    classifier = job.model.classifier
    forward, read = type(classifier).forward, images.read_image
    if change == "weights":
        job.model.head.temperature.mul_(2)
    elif change == "layer":  # which the few images that are compared would not show
        classifier.limit = torch.nn.Hardtanh(-99, 99)
    elif change == "hook":
        classifier.register_forward_pre_hook(lambda _, inputs: inputs[0] * 1.001)
    elif change == "code":
        monkeypatch.setattr(type(classifier), "forward", lambda own, x: forward(own, x.flip(1)))
    elif change == "decoding":
        monkeypatch.setattr(images, "read_image", lambda *given: read(*given) // 2)
    job(n=7 if change == "options" else None)
    assert len(job.asked[-1]) == 66


def test_the_journal_is_private_and_lies_beside_a_links_target(job, tmp_path):
    (link := tmp_path / "link.csv").symlink_to(job.out)
    with journal_for(link, "other", []), pytest.raises(FileExistsError, match="another"):
        job()
    kill_at_the_end(job)
    assert job.out.with_name(".p.csv.journal").stat().st_mode & 0o077 == 0
    job(link)
    assert len(job.asked[-1]) == 1 and link.is_symlink()


def test_a_fork_does_not_keep_a_killed_job_locked(job):
    wait, release = os.pipe()

    def work():
        with journal_for(job.out, "other", []):
            started, start = os.pipe()
            if not os.fork():
                os.write(start, b".")
                os.read(wait, 1)
                os._exit(0)
            os.read(started, 1)
            os.kill(os.getpid(), signal.SIGKILL)

    if not (pid := os.fork()):
        work()
    os.waitpid(pid, 0)
    try:
        assert len(job()) == 1
    finally:
        os.write(release, b".")


def test_images_inside_a_table_resume_too(job, tmp_path):
    good = job.expected.dropna().reset_index(drop=True)
    cells = [{"bytes": Path(name).read_bytes(), "path": name} for name in good.file]
    pd.DataFrame({"image": cells}).to_parquet(table := tmp_path / "t.parquet")

    def run():
        fastflow.predict(job.model, table, job.out, progress=False)

    run.out = job.out
    kill_at_the_end(run)
    cells[1]["bytes"], good.iloc[1, 1:] = cells[-1]["bytes"], good.iloc[-1, 1:]
    pd.DataFrame({"image": cells}).to_parquet(table)
    run()
    assert len(job.asked[-1]) == 1
    same(job.out, good)


def test_a_folder_of_shards_gives_the_images_inside_them(job, tmp_path):
    good = job.expected.dropna().reset_index(drop=True)
    cells = [{"bytes": Path(name).read_bytes(), "path": name} for name in good.file]
    (data := tmp_path / "export/data").mkdir(parents=True)
    for split, own in (("test", cells[:2]), ("train", cells[2:])):
        pd.DataFrame({"image": own}).to_parquet(data / f"{split}-00000-of-00001.parquet")
    fastflow.predict(job.model, data.parent, job.out, progress=False)
    same(job.out, good)


def test_the_suffix_decides_the_format(job):
    job(job.out.with_suffix(".TSV"))
    job(job.out.with_suffix(".pq"))
    tabs = pd.read_csv(job.out.with_suffix(".TSV"), sep="\t")
    for found in (tabs, pd.read_parquet(job.out.with_suffix(".pq"))):
        pd.testing.assert_frame_equal(found, job.expected, atol=2e-4)


def test_two_writers_and_unasked_overwrites_are_refused(job):
    with journal_for(job.out, "other", []), pytest.raises(FileExistsError, match="another"):
        job()
    job()
    with pytest.raises(FileExistsError, match="overwrite"):
        job()
    os.mkfifo(pipe := job.out.with_name("pipe"))
    with pytest.raises(FileExistsError, match="a pipe"):
        job(pipe, overwrite=True)
    with pytest.raises(TypeError, match="no option 'noise'"):
        job(overwrite=True, noise="independent")
    with pytest.raises(ValueError, match=r"as \.xlsx: use \.csv"):
        job(job.out.with_suffix(".xlsx"))


def test_an_image_that_the_classifier_fails_on_is_marked(photos):
    class Fragile(TinyNet):
        def forward(self, x):
            return super().forward(x + 0 * x[:, :1].mean(dim=(2, 3), keepdim=True).log())

    failures = fastflow.predict(wrap(Fragile()), photos / "val", out := io.StringIO())
    assert len(failures) == 12
    assert all("blue" in failure and "NaN" in failure for failure in failures)
    assert pd.read_csv(io.StringIO(out.getvalue())).label.count() == 12
