"""A first run on little data looks like the success that it is, and says what it is doing."""

import json
import re
import shlex
import threading

import jax
import pytest
from helpers import planted_arrays

from cbm_jax import progress
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.report.caveats import interval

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
def test_the_demo_prints_no_warning(cbm, tmp_path):
    outcome = cbm("demo", "--out", tmp_path)
    assert "Warning" not in outcome.err
    assert "not reached" not in outcome.out
    assert "'ankle cuffs'" in outcome.out


def test_the_interval_is_wilsons():
    p, n, z = 7 / 9, 9, 1.959964
    centre, spread = p + z**2 / (2 * n), z * (p * (1 - p) / n + z**2 / (4 * n**2)) ** 0.5
    ends = [(centre + side * spread) / (1 + z**2 / n) for side in (-1, 1)]
    assert interval(p, n) == pytest.approx(ends)


def test_a_silent_stage_is_reported_and_so_is_compiling(monkeypatch):
    lines, heard = [], threading.Event()

    def wait_for_a_line(x=0.0):
        heard.clear()
        assert heard.wait(60)
        heard.clear()  # that one may have been composed before the wait began
        assert heard.wait(60)
        return x

    monkeypatch.setattr(progress, "SECONDS_OF_SILENCE", 0.02)
    monkeypatch.setattr(progress._heartbeat, "_write", lambda t: (lines.append(t), heard.set()))
    before = {*threading.enumerate()}
    with progress.keep_talking(), progress.keep_talking():
        progress.stage("Pondering", announce=False)
        jax.jit(wait_for_a_line)(1.0)
        assert any(line.startswith("Pondering: compiling (") for line in lines)
        wait_for_a_line()
        assert lines[-1].startswith("Pondering: still going (")
    assert {*threading.enumerate()} <= before
