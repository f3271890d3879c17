"""A model's folder among other writers and readers, and in other people's hands."""

import multiprocessing
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fastflow
from fastflow.common.locks import Lock
from tests.heads import random_inputs, random_model


def numbered(temperature):
    model = fastflow.Model.from_features(4, ["a", "b"])
    model.head.temperature.fill_(temperature)
    return model


def test_saves_and_loads_that_overlap_see_whole_models(tmp_path):
    models = [numbered(1), numbered(2)]
    models[0].save(tmp_path)

    def step(i):
        if i % 3 < 2:
            models[i % 3].save(tmp_path, overwrite=True)
        return fastflow.load(tmp_path).head.temperature.item()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(step, range(45))) == {1, 2}
    assert len(list(tmp_path.iterdir())) == 3


def test_of_two_first_saves_one_is_refused(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(model.save, tmp_path) for model in (numbered(1), numbered(2))]
    winner = 1 + [save.exception() for save in saves].index(None)
    assert isinstance(saves[2 - winner].exception(), FileExistsError)
    assert fastflow.load(tmp_path).head.temperature == winner


def test_a_model_that_changed_after_it_was_loaded_is_kept(tmp_path):
    numbered(1).save(tmp_path / "m")
    (tmp_path / "link").symlink_to("m")
    loaded = fastflow.load(tmp_path / "link")
    for temperature in (3, 4):
        loaded.head.temperature.fill_(temperature)
        loaded.save(tmp_path / "m", overwrite=True, unless_changed=True)
    numbered(2).save(tmp_path / "m", overwrite=True)
    with pytest.raises(FileExistsError, match="changed since it was loaded"):
        loaded.save(tmp_path / "link", overwrite=True, unless_changed=True)
    assert fastflow.load(tmp_path / "m").head.temperature == 2


@pytest.mark.filterwarnings("ignore:training the head did not lower")
def test_digests_of_the_training_data_stay_on_this_machine(tmp_path, monkeypatch):
    model = random_model(features=4)
    train, val = ((*random_inputs(model, 40, seed), [0, 1] * 20) for seed in (0, 1))
    fastflow.fit_features(model, train, val, steps=2, progress=False)
    model.save(tmp_path / "m")
    shared = b"".join(path.read_bytes() for path in (tmp_path / "m").iterdir())
    assert not any(digest.numpy().tobytes() in shared for digest in model.seen["train"])

    moved = fastflow.load(shutil.move(tmp_path / "m", tmp_path / "moved"))
    fastflow.calibrate(moved, val)
    moved.save(tmp_path / "again")
    with pytest.raises(ValueError, match="40 of these 40 images were used by fit"):
        fastflow.calibrate(fastflow.load(tmp_path / "again"), train)
    monkeypatch.setenv("FASTFLOW_CACHE", str(tmp_path / "another machine"))
    assert not len(fastflow.load(tmp_path / "again").seen["train"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("delays_fork", [False, True])
def test_a_fork_inherits_no_held_lock(delays_fork):
    lock, held, leave, done = Lock(delays_fork), threading.Event(), threading.Event(), []

    def hold():
        with lock:
            held.set()
            leave.wait(0.2 if delays_fork else 60)
            done.append(True)

    def child():
        assert lock.acquire(blocking=False) and bool(done) == delays_fork

    threading.Thread(target=hold).start()
    held.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    leave.set()
    process.join(60)
    assert process.exitcode == 0
