"""A first run on little data looks like the success that it is, and says what it is doing."""

import io
import json
import re
import shlex
import threading
from types import SimpleNamespace

import pytest
from helpers import planted_arrays
from rich.console import Console

from cbm_jax import progress
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.tasks import ONE_CLASS

QUICK = "--set", "train.epochs=20", "--set", "train.learning_rate=0.02"


@pytest.fixture
def small(tmp_path):
    """Three classes of 14 images and 11 concepts, of which the last is seen just once."""
    arrays = planted_arrays(train=33, test=9, classes=3, concepts=11)
    arrays["C_train"][:, -1] = [row < 2 for row in range(33)]
    import_arrays(tmp_path / "store", arrays, [f"mark {k}" for k in range(11)])
    return tmp_path


def test_little_data_gets_the_necs_that_it_allows(cbm, small):
    outcome = cbm("run", "--out", small, *QUICK)
    out, metrics = " ".join(outcome.out.split()), json.loads((small / "metrics.json").read_text())
    assert "Warning" not in outcome.err
    assert "not reached" not in out
    assert out.count("average over NEC 5 to 30 is missing") == 1
    assert "rough, as they rest on 9 test images" in out
    assert re.search("hardly be learnt.*'mark 10'", outcome.err)

    random = metrics["baselines"]["random"]
    assert {"1", "2"} <= metrics["anec"].keys() <= random["anec"].keys()
    for result in (metrics, random):
        assert result["anec_avg"] is None
        reached = {*map(int, result["anec"])}
        assert result["unreached"] == [nec for nec in range(5, 31, 5) if nec not in reached]


def test_a_nec_that_was_asked_for_is_warned_of_with_a_remedy_that_works(cbm, small):
    run = "run", "--out", small, "--set", "baselines=false", *QUICK
    outcome = cbm(*run, "--nec", "2,20")
    assert "20 not reached" in " ".join(outcome.out.split())
    (remedy,) = re.findall("Warning: NEC 20 cannot be reached.*For example: (.*)", outcome.err)
    assert "Warning" not in cbm(*run, "--overwrite", *shlex.split(remedy)).err


@pytest.mark.slow
def test_the_demo_of_vlg_cbm_prints_no_warning(cbm, tmp_path):
    outcome = cbm("demo", "--method", "vlg-cbm", "--out", tmp_path)
    assert "Warning" not in outcome.err
    assert "not reached" not in outcome.out
    assert "for want of examples: 'ankle cuffs'" in outcome.out


def test_the_interval_is_wilsons():
    p, n, z = 7 / 9, 9, 1.959964
    centre, spread = p + z**2 / (2 * n), z * (p * (1 - p) / n + z**2 / (4 * n**2)) ** 0.5
    ends = [(centre + side * spread) / (1 + z**2 / n) for side in (-1, 1)]
    assert ONE_CLASS.interval(p, n) == pytest.approx(ends)


def test_a_log_gets_a_line_for_a_stage_and_one_for_each_half_minute(monkeypatch, capsys):
    seconds = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: seconds))
    before = {*threading.enumerate()}
    with progress.keep_talking():
        progress.stage("Pondering")
        progress.stage("Tidying", announce=False)
        assert {*threading.enumerate()} <= before  # so nothing can speak unasked
        for total in (2, 7):
            with progress.track("Embedding", total, announce=False) as advance:
                for _ in range(total):
                    seconds += 10
                    advance(1)
    lines = ["Pondering", "Embedding: 3/7, 0:00:40 left", "Embedding: 6/7, 0:00:10 left"]
    assert capsys.readouterr().err.splitlines() == lines


def test_a_terminal_shows_the_stage_and_leaves_standard_output_alone(monkeypatch, capsys):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "console", terminal)
    with progress.keep_talking(), progress.keep_talking():
        progress.stage("Pondering", announce=False)
        print("a result")
        with progress.track("Counting", 3) as advance:
            advance(3)
        progress.stage("Tidying", announce=False)
    assert re.search("Pondering.*Counting.*3/3.*Tidying", screen.getvalue(), re.DOTALL)
    assert screen.getvalue().endswith("\x1b[2K")  # the spinner's line is erased
    assert capsys.readouterr().out == "a result\n"
