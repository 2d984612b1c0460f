"""A folder's checkpoints, its claim and SIGTERM, each by itself."""

import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock

from cbm_jax import CbmError, CbmWarning
from cbm_jax.runs import checkpoints
from cbm_jax.runs.checkpoints import UNFINISHED, resumable
from cbm_jax.runs.claims import Terminated, claimed

NAME = "training-0123456789abcdef"


class Killed(Exception):
    pass


def progress_at(step):
    return lambda: {"step": np.int32(step), "weights": np.full(999, step / 7)}


def saved_step(out):
    arrays = resumable(out).__enter__().restore(NAME)
    return arrays and int(arrays["step"])


@pytest.mark.parametrize(("seconds_a_step", "steps_saved"), [(7, [5, 10]), (45, range(1, 13))])
def test_progress_is_saved_when_half_a_minute_has_passed_since_the_last_save(
    tmp_path, monkeypatch, seconds_a_step, steps_saved
):
    step, saved = 0, []
    clock = SimpleNamespace(monotonic=lambda: step * seconds_a_step)
    monkeypatch.setattr(checkpoints, "time", clock)
    monkeypatch.setattr(checkpoints, "_write", lambda _, arrays: saved.append(arrays["step"]))
    with resumable(tmp_path) as kept:
        for step in range(1, 13):
            kept.offer(NAME, progress_at(step))
    assert saved == list(steps_saved)


def test_sigterm_saves_first_and_finished_work_leaves_nothing(tmp_path):
    def work():
        with claimed(tmp_path), resumable(tmp_path) as kept:
            kept.offer(NAME, progress_at(3))
            assert not (tmp_path / UNFINISHED).exists()
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            os.kill(os.getpid(), signal.SIGTERM)
            kept.offer(NAME, progress_at(4))

    with pytest.raises(Terminated, match="143"):
        work()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with claimed(tmp_path), resumable(tmp_path) as kept:
        np.testing.assert_equal(kept.restore(NAME), progress_at(3)())
    assert not (tmp_path / UNFINISHED).exists()


def test_a_damaged_checkpoint_is_not_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_JAX_CHECKPOINT_SECONDS", "0")
    kept = resumable(tmp_path).__enter__()
    for step in (1, 2):
        kept.offer(NAME, progress_at(step))
    assert [folder.name for folder in (tmp_path / UNFINISHED).iterdir()] == [f"{NAME}-1"]
    assert saved_step(tmp_path) == 2
    file = max(tmp_path.rglob("*/d/*"), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.warns(CbmWarning, match="damaged, so the work"):
        assert saved_step(tmp_path) is None


def test_a_folder_that_is_taken_or_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with FileLock(tmp_path / ".run.lock"), pytest.raises(CbmError, match="Another process"):
        claimed(tmp_path).__enter__()
    with pytest.raises(CbmError, match=r"Cannot write to .*Not a directory"):
        claimed(tmp_path / "file" / "run").__enter__()
    with pytest.raises(Killed), claimed(tmp_path / "new" / "run"):
        raise Killed
    assert not (tmp_path / "new").exists()
