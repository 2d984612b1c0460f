"""Mistakes that would give a wrong result without a word, or would show after the long work."""

import io
import json
import os
import sys
import warnings

import numpy as np
import pytest
from helpers import needs_torch, paint_images, python
from PIL import Image

import cbm_jax
from cbm_jax import CbmError, CbmWarning
from cbm_jax.analyses import trials
from cbm_jax.analyses.baselines import prefixed_warnings
from cbm_jax.errors import warn
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.precompute.pretrained import release_gpu_memory
from cbm_jax.runs.config import read_config

QUICK = {"head.nec": [2], "train.epochs": 2}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run --store a --store=b", "--store is given 2 times"),
        ("run --concepts a --concepts b", "--concepts is given 2 times"),
        ("import --store s --features a --features b", "--features is given 2 times"),
        ("train --seed 1 --seed 2", "--seed is given 2 times"),
        ("train --set train.epochs=9 --set train.epochs=1", "--set gives train.epochs twice"),
    ],
)
def test_nothing_is_dropped_for_a_later_option(cbm, args, message):
    assert f"Error: {message}" in cbm(*args.split(), status=2).err


@pytest.mark.parametrize(
    "command", ["run", "train", "sweep --grid seed=0,1", "compare", "anec", "path"]
)
def test_an_out_that_cannot_be_written_is_found_first(
    cbm, tmp_path, planted_store, planted_file, command
):
    (tmp_path / "file").touch()
    out = tmp_path / "file" / "run"
    data = [planted_file] if command in ("anec", "path") else ["--store", planted_store]
    error = cbm(*command.split(), *data, "--out", out, status=2).err
    assert error.startswith(f"Error: Cannot write to {out}: Not a directory.")


@pytest.mark.slow
@needs_torch
def test_a_rerun_says_what_changed_before_any_model_runs(cbm, tmp_path, monkeypatch):
    import tiny_models

    images, concepts = paint_images(tmp_path / "images", 10), tmp_path / "concepts.json"
    lists = {"blue": ["sky"], "green": ["leaf"], "red": ["rose"]}
    concepts.write_text(json.dumps(lists))
    command = ["run", "--images", images, "--concepts", concepts, "--out", tmp_path / "run"]
    command += ["--backbone", tiny_models.vision(tmp_path / "vision"), "--nec", 1]
    command += ["--detector", tiny_models.owl(tmp_path / "owl"), "--set", "annotate.floor=0"]
    command += ["--set", "train.threshold=0", "--set", "train.epochs=1", "--set", "baselines=false"]
    command += ["--set", "train.crop_probability=0"]
    cbm(*command)
    monkeypatch.setattr("cbm_jax.io.store.entry.PlannedEntry.fill", None)
    assert "already trained" in cbm(*command).err

    error = cbm(*command, "--set", "embed.dtype=float16", status=2).err
    assert "differs in its features ('dtype')" in error
    concepts.write_text(json.dumps(lists | {"red": ["brick"]}))
    error = cbm(*command, status=2).err
    assert "differs in its concepts (added: 'brick'; removed: 'rose')" in error
    assert "--overwrite" in error
    next(images.rglob("*.png")).unlink()
    assert "differs in its images" in cbm(*command, status=2).err


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ("cf-cbm", "head.l1_ratio"),
        ("lm4cv", "head.tol"),
        ("vlg-cbm", "train.momentum"),
        ("cf-cbm", "train.gate_threshold"),
    ],
)
def test_a_sweep_over_a_setting_that_changes_nothing(planted_data, method, key):
    with pytest.raises(CbmError, match=f"Cannot sweep {key}, as it changes nothing"):
        cbm_jax.sweep(planted_data, {key: [0.5, 0.9]}, settings={"method": method})


def test_a_store_of_arrays_is_told_which_array_it_lacks(cbm, planted_store, tmp_path):
    call = "train", "--store", planted_store, "--nec", 2, "--set", "train.epochs=1"
    error = cbm(*call, "--method", "cdm", "--out", tmp_path / "cdm", status=2).err
    assert "give `cbm import` embeddings_train too" in error
    assert "cbm embed" not in error
    cbm(*call, "--method", "supervised", "--out", tmp_path / "run")  # C_train is the truth
    assert cbm_jax.load(tmp_path / "run").has_probabilities


@pytest.mark.slow
@needs_torch
def test_twelve_bit_photos_are_explained_as_they_were_trained_on(cbm, tmp_path):
    import tiny_models

    rng = np.random.default_rng(0)
    for at in range(20):
        folder = tmp_path / "scans" / ("dark", "light")[at % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(2000, size=(32, 32)) + at % 2 * 2000
        Image.fromarray(pixels.astype(np.uint16)).save(folder / f"{at}.png")
    backbone, out = tiny_models.vision(tmp_path / "vision"), tmp_path / "run"
    options = "--backbone", backbone, "--method", "probe", "--nec", 1, "--set", "pixel_bits=12"
    cbm("run", "--images", tmp_path / "scans", "--out", out, *options, "--set", "baselines=false")
    model, test = cbm_jax.load(out), cbm_jax.load_data(out).test
    photo = tmp_path / "scans" / test.image_name(test.rows[0])
    (explained,) = json.loads(cbm("explain", out, photo, "--format", "json").out)
    stored = model.logits(test[:1])
    assert explained["logit"] == pytest.approx(stored.max(), abs=1e-3)
    np.testing.assert_allclose(model.logits(model.embed([photo])), stored, atol=1e-3)


def test_a_sweep_says_when_a_setting_turns_out_to_change_nothing(planted_data):
    settings = QUICK | {"head.protocol": "paper"}  # whose λ are fixed
    with pytest.warns(CbmWarning, match=r"head\.min_ratio changed no figure"):
        cbm_jax.sweep(planted_data, {"head.min_ratio": [1e-3, 1e-4]}, settings=settings)


def test_trials_of_other_numerics_or_with_damage_are_redone(
    tmp_path, monkeypatch, capsys, planted_store
):
    def trials_done():
        result = cbm_jax.sweep(planted_store, {"seed": [0]}, tmp_path, settings=QUICK)
        assert result.trials[0]["test"] > 0.5
        return "of which 1 are done" in capsys.readouterr().err

    assert [trials_done(), trials_done()] == [False, True]
    (file,) = tmp_path.glob("trials/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"test": {"2": 0.0}}))
    with pytest.warns(CbmWarning, match="damaged"):
        assert not trials_done()
    monkeypatch.setattr(trials, "numerics_digest", lambda: "of the next release")
    assert not trials_done()


def test_the_paths_of_a_comparisons_row_are_relative_to_the_file(tmp_path):
    text = '[compare.rows."a.b"]\nconcepts = "c.json"\nembed.checkpoint = "w.pt"\nmethod = "labo"'
    (tmp_path / "a.toml").write_text(text)
    assert read_config(tmp_path / "a.toml", {}).compare.rows == {
        "a.b": {
            "concepts": str(tmp_path / "c.json"),
            "embed.checkpoint": str(tmp_path / "w.pt"),
            "method": "labo",
        }
    }


def test_warnings_outlive_the_error_that_they_may_explain():
    def fail():
        with prefixed_warnings("seed=1"):
            warn("Two concepts were dropped.")
            raise CbmError("No concept is left.")

    with pytest.warns(CbmWarning, match="seed=1: Two concepts"), pytest.raises(CbmError):
        fail()


def test_a_bare_zero_or_one_is_refused_as_it_could_be_a_score_or_a_switch(planted_data, planted):
    model = cbm_jax.fit(planted_data.train, nec=2, epochs=2)
    for bare in (0, np.int64(1)):
        with pytest.raises(CbmError, match=f"Give {bool(bare)}"):
            model.concept_scores(planted["X_test"], values={"part 3": bare})
    model.concept_scores(planted["X_test"], values={"part 3": 0.0, "part 4": False})


@pytest.mark.slow
def test_figures_of_very_long_names_and_of_other_scripts(cbm, tmp_path, planted):
    names = ["x" * 3000, "long words " * 15, "白い翼と黒い尾", "짧은 부리"]
    concepts = [f"{name} {k}" for k in range(3) for name in names]
    import_arrays(tmp_path / "store", planted, concepts, names)
    cbm_jax.run(out=tmp_path, nec=[2, 3], baselines=False, train={"epochs": 2})
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        error = cbm("report", tmp_path, "--figures", tmp_path / "figures").err
    assert (error.count("font lacks"), error.count("Glyph"), error.count("layout")) == (1, 0, 0)
    sizes = [Image.open(file).size for file in tmp_path.glob("figures/*.png")]
    assert len(sizes) >= 4
    assert np.max(sizes) < 2000


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    from cbm_jax.cli import main

    (tmp_path / "a.txt").write_text("翼\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    with pytest.raises(SystemExit, match="0"):
        main(["concepts", "show", str(tmp_path / "a.txt")])
    assert terminal.buffer.getvalue().endswith(b"\\u7ffc\n")


@needs_torch
def test_pytorch_and_jax_leave_each_other_room_on_a_gpu(monkeypatch):
    import torch

    calls = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("emptied"))
    for is_in_use in (False, True):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda answer=is_in_use: answer)
        release_gpu_memory()
    assert calls == ["emptied"]

    monkeypatch.delenv(name := "XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    code = f"import os, cbm_jax.cli.startup as s; s.cbm(); print(os.environ['{name}'])"
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert [python("-c", code, **path), python("-c", code, **path, **{name: "true"})] == [
        "false\n",
        "true\n",
    ]
