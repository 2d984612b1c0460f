"""Commands and fitted models, on stores that need no PyTorch."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import WITHOUT_TORCH, paint_images, python
from PIL import Image

import cbm_jax
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.runs.config import read_config
from cbm_jax.runs.reopening import SAMPLE_STORE

QUICK = ["--nec", "2,5", "--set", "train.epochs=20", "--set", "train.learning_rate=0.01"]


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture
def run(cbm, tmp_path, planted_store):
    shutil.copytree(planted_store, tmp_path / "run" / "store")
    cbm("train", "--out", tmp_path / "run", *QUICK)
    return tmp_path / "run"


@pytest.mark.slow
def test_the_demo_passes_82_percent_without_pytorch_or_a_warning(tmp_path):
    program = "import sys; sys.stderr = sys.stdout; from cbm_jax.cli import main; main()"
    shown = python("-c", WITHOUT_TORCH + program, "demo", "--out", tmp_path)
    assert "are not believed" in shown
    assert "Warning" not in shown
    assert "not reached" not in shown
    metrics = metrics_in(tmp_path)
    assert metrics["accuracy"] == metrics["anec"]["5"] > 0.82
    assert f"{metrics['accuracy']:.2%}" in shown
    assert "model-labelled" in shown
    assert len(cbm_jax.load(tmp_path).concepts) >= 100
    assert sum(file.stat().st_size for file in SAMPLE_STORE.rglob("*")) < 25e6


def test_evaluate_reports_the_loaded_models_accuracy_after_a_move(cbm, run, planted):
    moved = run.rename(run.with_name("moved"))
    shown = cbm("evaluate", moved).out
    metrics, model = metrics_in(moved), cbm_jax.load(moved)
    truth = np.array(["ant", "bee", "cat", "dog"])[planted["y_test"]]
    assert metrics["accuracy"] == (model.predict(planted["X_test"]) == truth).mean() > 0.8
    assert metrics["anec"]["2"] == (model.predict(planted["X_test"], nec=2) == truth).mean()
    assert metrics["anec_avg"] == pytest.approx(np.mean(list(metrics["anec"].values())))
    assert metrics["baselines"]["random"]["anec"]["2"] < metrics["anec"]["2"]
    assert metrics["baselines"]["probe"]["accuracy"] > 0.8
    assert f"{metrics['baselines']['random']['anec']['5']:.2%}" in shown
    assert Image.open(moved / "anec.png").width > 500
    with (moved / "concepts.csv").open() as file:
        assert [row["concept"] for row in csv.DictReader(file)] == model.concepts


def test_evaluate_needs_the_store_that_was_trained_on(cbm, run, planted_store):
    shutil.rmtree(run / "store")
    assert "Give --store" in cbm("evaluate", run, status=2).err
    assert "other rows" in cbm("evaluate", run, "--store", SAMPLE_STORE, status=2).err
    cbm("evaluate", run, "--store", planted_store, "--no-baselines")
    assert "baselines" not in metrics_in(run)


def test_an_explanation_adds_up_and_names_the_planted_concepts(run, planted):
    model, X = cbm_jax.load(run), planted["X_test"]
    scores, logits = model.concept_scores(X), model.logits(X)
    explanations = model.explain(X, top=3)
    assert [e.label for e in explanations] == model.predict(X).tolist()
    for e, row, own in zip(explanations, scores, logits, strict=True):
        assert sum(r.contribution for r in e.reasons) + e.remainder + e.bias == pytest.approx(
            own.max(), abs=1e-4
        )
        every = row * model.heads[5].weight[own.argmax()]
        assert [r.concept for r in e.reasons] == [
            model.concepts[k] for k in np.argsort(-abs(every))[:3]
        ]
        assert all(r.text.startswith("NOT ") == (r.score < 0) for r in e.reasons)
    owners = [int(e.reasons[0].concept.split()[1]) % 4 for e in explanations]
    assert (owners == logits.argmax(axis=1)).mean() > 0.9
    with pytest.raises(cbm_jax.CbmError, match="only at 2, 5"):
        model.predict(X, nec=7)
    with pytest.raises(cbm_jax.CbmError, match="images × 16"):
        model.explain(X[:, :3])


def test_a_finished_run_is_kept_unless_overwriting_is_asked_for(cbm, run):
    before = (run / "run.json").read_text()
    assert "already trained" in cbm("train", "--out", run, *QUICK).err
    assert "differs in 'seed'" in cbm("train", "--out", run, *QUICK, "--seed", 1, status=2).err
    assert (run / "run.json").read_text() == before
    cbm("evaluate", run, "--no-baselines")
    cbm("train", "--out", run, *QUICK, "--seed", 1, "--overwrite")
    assert json.loads((run / "run.json").read_text())["config"]["seed"] == 1
    assert len(list(run.glob("checkpoint-*"))) == 1
    assert not (run / "metrics.json").exists()


def test_a_damaged_run_gets_a_clear_message(run):
    (checkpoint,) = run.glob("checkpoint-*")
    for file in checkpoint.rglob("*"):
        if file.is_file() and file.parent.name == "d":
            file.write_bytes(b"")
    with pytest.raises(cbm_jax.CbmError, match="missing or damaged"):
        cbm_jax.load(run)
    with pytest.raises(cbm_jax.CbmError, match="is not a run"):
        cbm_jax.load(run / "store")


def test_a_run_with_too_few_concepts_says_which_nec_it_has(cbm, tmp_path, planted):
    few = {name: planted[name][:, :4] for name in ("C_train", "C_test")}
    import_arrays(tmp_path / "store", planted | few, ["[red]", "=1+1", "$x$", "d"])
    outcome = cbm("run", "--out", tmp_path, "--set", "train.epochs=3", "--set", "baselines=false")
    metrics = metrics_in(tmp_path)
    assert "Warning" not in outcome.err
    assert list(metrics["anec"])[:2] == ["1", "2"]
    assert metrics["unreached"] == [5, 10, 15, 20, 25, 30]
    assert metrics["anec_avg"] is None
    assert "not reached" not in outcome.out
    assert "there are only 4 concepts" in " ".join(outcome.out.split())
    assert "\n'=1+1," in (tmp_path / "concepts.csv").read_text()


def test_anec_writes_heads_that_reproduce_its_metrics(cbm, tmp_path, planted_file, planted):
    out = tmp_path / "out"
    outcome = cbm("anec", planted_file, "--out", out, "--nec", "3,5,20")
    metrics, heads = metrics_in(out), np.load(out / "heads.npz")
    X = (planted["X_test"] - heads["mean"]) / heads["std"]
    predicted = heads["classes"][(X @ heads["weight_5"].T + heads["bias_5"]).argmax(axis=1)]
    assert metrics["accuracy"] == metrics["anec"]["5"] == (predicted == planted["y_test"]).mean()
    assert (metrics["anec_avg"], metrics["unreached"]) == (None, [20])
    assert "NEC 20 cannot be reached" in outcome.err
    assert (out / "anec.png").exists()
    assert "--overwrite" in cbm("anec", planted_file, "--out", out, status=2).err
    refit = cbm(
        "anec", planted_file, "--out", out, "--nec", 3, "--set", "head.refit=true", "--overwrite"
    )
    assert "refit: not the paper's ANEC" in refit.out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run --images absent --concepts list.txt --out run", "absent is not a folder"),
        ("run --images images --out run", "Give --concepts"),
        ("run --images images --concepts list.txt", "Give --out"),
        ("run --out run", "Give --images"),
        ("run --out run --preset huge", "'paper' or 'light'"),
        ("run --out run --method magic", "must be one of 'vlg-cbm'"),
        ("run --out run --set train.epoch=3", "no setting train.epoch"),
        ("run --out run --set train.epochs=0", "train.epochs = 0: should be greater than 0"),
        ("run --out run --nec five", "whole numbers"),
        ("run list.txt", "not valid TOML"),
        ("run --images images --concepts list.txt --out images/run", "inside the image folder"),
        ("embed --images images --store s --shard 2/2", "--shard takes I/N"),
        ("train --store images --out run", "not a store"),
        ("anec list.txt --out run", "Cannot read list.txt"),
        ("anec images --out run", "lacks 'X_train'"),
        ("explain images list.txt", "not a run"),
        ("concepts show absent.json", "Cannot read absent.json"),
        ("--process 0/2 train", "--coordinator"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(cbm, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    paint_images(tmp_path / "images", 2)
    (tmp_path / "list.txt").write_text("a tail\n")
    outcome = cbm(*args.split(), status=2)
    assert message in outcome.err
    assert (outcome.out, outcome.err.count("\n")) == ("", 1)


def test_a_configs_paths_are_relative_to_it_and_options_win(tmp_path):
    (tmp_path / "a.toml").write_text(
        'images = "photos"\nseed = 3\n[train]\nepochs = 7\nbalance = true'
    )
    config = read_config(tmp_path / "a.toml", {"train.epochs": 9})
    assert (config.images, config.seed) == (str(tmp_path / "photos"), 3)
    assert (config.train.epochs, config.train.balance) == (9, True)


def test_help_does_not_load_jax():
    program = """
import atexit, sys, cbm_jax.cli
atexit.register(lambda: print("jax" in sys.modules))
cbm_jax.cli.main()
"""
    assert python("-c", program, "run", "--help").splitlines()[-1] == "False"


def test_importing_is_light_and_leaves_jax_as_it_was():
    program = """
import sys, jax
before = dict(jax.config.values)
import cbm_jax
cbm_jax.anec, cbm_jax.elastic_net_prox
assert "pydantic" not in sys.modules  # it is for settings, which a saved model has too
cbm_jax.load
print(jax.config.values == before, {"torch", "matplotlib"} & set(sys.modules))
"""
    assert python("-c", program) == "True set()\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backbone timm:resnet18", "no features with the 'model'"),
        ("--preset paper", "no features with the 'model'"),
        ("--prompts all", "no detections with the 'prompts'"),
        ("--concepts list.txt", "no detections with the 'concepts'"),
        ("--preset light --set embed.crops=5 --set train.crop_probability=0.5", "has no crops"),
    ],
)
def test_settings_that_a_store_was_not_made_with_are_refused(
    cbm, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.txt").write_text("a tail\n")
    outcome = cbm("run", "--store", SAMPLE_STORE, "--out", "run", *options.split(), status=2)
    assert message in outcome.err


def test_training_on_detections_without_crops_says_so(cbm, tmp_path):
    shutil.copytree(SAMPLE_STORE, tmp_path / "store", ignore=shutil.ignore_patterns("crops-*"))
    assert (
        "without crops"
        in cbm(
            "train", "--out", tmp_path, "--method=vlg-cbm", "--nec=1", "--set=train.epochs=1"
        ).err
    )


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "located-cbm"),
        ({"preset": "paper"}, "vlg-cbm"),
        ({"train.hidden_layers": 1}, "vlg-cbm"),
        ({"out": None, "store": "new"}, "vlg-cbm"),
        ({"images": None, "store": SAMPLE_STORE}, "located-cbm"),
        ({"images": None}, "vlg-cbm"),
    ],
)
def test_the_default_method_is_the_best_that_the_data_allow(settings, method):
    config = read_config(None, {"images": "photos", "concepts": "c.json", "out": "a"} | settings)
    assert (config.method, config.preset) == (method, settings.get("preset", "light"))
