"""Bits are flipped in saved files. Each flip is reported, or changes no result."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import ROOT

import cbm_jax
from cbm_jax import CbmError
from cbm_jax.io.store.store import Store
from cbm_jax.runs.reopening import Run
from cbm_jax.runs.reports import saved_metrics

KINDS = ("features", "labels", "detections", "crops", "embeddings", "patches", "texts", "truth")
RECORD_KEYS = ("config", "model", "sources", "store", "backbone", "training")
FLIPS_A_FILE = 3


@pytest.fixture
def released(tmp_path):
    """A run from before checksums, whose store has every kind of entry."""
    return shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "run")


def files_in(folder):
    return [file for file in sorted(folder.rglob("*")) if file.is_file() and file.stat().st_size]


def flips(files, seed=0):
    """Yields each file while one of its bits is flipped, several times over."""
    rng = np.random.default_rng(seed)
    for file in files:
        sound = file.read_bytes()
        for bit in rng.integers(8 * len(sound), size=FLIPS_A_FILE):
            content = bytearray(sound)
            content[bit // 8] ^= 1 << bit % 8
            file.write_bytes(content)
            yield file
        file.write_bytes(sound)


def store_contents(path):
    store = Store(path)
    contents = [store.classes, store.sizes, store.images, store.rows.to_pydict()]
    for entry in store.entries(*KINDS):
        contents += [entry.recipe, entry.origin]
        contents += [entry.array(file.stem).tobytes() for file in sorted(entry.path.glob("*.npy"))]
        contents += [entry.table(file.stem).to_pydict() for file in entry.path.glob("*.parquet")]
    return contents


def run_contents(path):
    run = Run(path)
    arrays = [np.asarray(array).tolist() for array in jax.tree.leaves(run.model)]
    record = {key: value for key, value in run.record.items() if key in RECORD_KEYS}
    return [arrays, record, saved_metrics(run)]


def assert_reported_or_harmless(files, read, folder):
    """By ordinary reading, and by `verify`. Returns the share of flips that reading reported."""
    expected, reported = read(), []
    for file in flips(files):
        try:
            found, message = read(), None
        except CbmError as error:
            found, message = expected, str(error)
        assert found == expected, file
        if message:
            assert file.name in message
            assert file.name in "".join(cbm_jax.verify(folder).damaged)
        reported.append(bool(message))
    assert not cbm_jax.verify(folder).damaged
    return np.mean(reported)


def test_every_file_of_a_store(cbm, released):
    store = released / "store"
    cbm("verify", store, "--add")
    assert assert_reported_or_harmless(files_in(store), lambda: store_contents(store), store) > 0.9


@pytest.fixture(scope="module")
def fresh(tmp_path_factory, planted_store):
    """A run with its store inside it, all written by this code."""
    out = tmp_path_factory.mktemp("fresh") / "run"
    shutil.copytree(planted_store, out / "store")
    cbm_jax.run(out=out, nec=[1, 2], baselines=False, train={"epochs": 2})
    cbm_jax.correct(out)
    return out


def test_every_file_of_a_run_and_an_export(cbm, fresh, tmp_path):
    cbm("export", fresh, "--out", export := tmp_path / "export")
    for folder in (fresh, export):
        found = cbm_jax.verify(folder)
        assert set(files_in(folder)) <= set(found.intact)
        assert not found.unchecked

    read_back = [fresh / name for name in ("run.json", "metrics.json", "checksums.json")]
    read_back += files_in(*fresh.glob("checkpoint-*"))
    assert assert_reported_or_harmless(read_back, lambda: run_contents(fresh), fresh) > 0.9
    # The others are for people and for other programs, so only `verify` can tell.
    for folder, files in ((fresh, fresh.glob("*.[chp][stn]*")), (export, files_in(export))):
        for file in flips(sorted(files)):
            damaged = "".join(cbm_jax.verify(folder).damaged)
            assert file.name in damaged


def test_verify_sees_bytes_that_no_reader_looks_at(fresh, released, tmp_path):
    def is_reported(folder, name, at):
        sound = (file := folder / name).read_bytes()
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        damaged = "".join(cbm_jax.verify(folder).damaged)
        file.write_bytes(sound)
        return file.name in damaged

    run = shutil.copytree(fresh, tmp_path / "fresh")
    writer = (run / "store/rows.parquet").read_bytes().index(b"parquet-cpp")
    assert is_reported(run, "store/rows.parquet", 0)
    assert is_reported(run, "store/rows.parquet", writer)
    assert is_reported(released, "store/rows.parquet", 0)
    for key in (b"checksum", b"files", b"metrics"):
        assert is_reported(run, "checksums.json", (run / "checksums.json").read_bytes().index(key))


def test_a_damaged_run_or_store_is_not_evaluated(cbm, fresh, tmp_path):
    run = shutil.copytree(fresh, tmp_path / "run")
    metrics = (run / "metrics.json").read_bytes()
    weights = max(files_in(*run.glob("checkpoint-*")), key=lambda file: file.stat().st_size)
    for file in flips([weights, *run.glob("store/features-*/*.npy")]):
        for command in ("evaluate", "verify"):
            assert f"{file} is missing or damaged" in cbm(command, run, status=2).err
    assert (run / "metrics.json").read_bytes() == metrics


def test_a_released_run_gets_checksums_only_when_asked(cbm, released):
    before = {file: file.read_bytes() for file in files_in(released)}
    assert "files have no checksum" in cbm("verify", released).out
    assert before.keys() <= set(cbm_jax.verify(released).unchecked)
    assert {file: file.read_bytes() for file in files_in(released)} == before
    expected = run_contents(released), store_contents(released / "store")

    assert "no checksum" not in cbm("verify", released, "--add").out
    assert (run_contents(released), store_contents(released / "store")) == expected
    record = json.loads((released / "run.json").read_text())
    record["model"]["classes"].reverse()
    (released / "run.json").write_text(json.dumps(record))
    (released / "concepts.csv").unlink()
    message = cbm("verify", released, status=2).err
    assert "run.json is missing or damaged" in message
    assert "concepts.csv is missing or damaged" in message


def test_checksums_are_not_added_beside_a_file_that_is_cut_short(cbm, released, tmp_path):
    (file,) = released.glob("store/features-*/features.npy")
    file.write_bytes(file.read_bytes()[:-9])
    assert str(file) in cbm("verify", released, "--add", status=2).err
    assert not list(released.rglob("checksums.json"))
    assert "not a store, a run or an export" in cbm("verify", tmp_path, status=2).err
