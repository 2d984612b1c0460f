import csv
import json

import numpy as np
import pytest
from helpers import ROOT

import cbm_jax
from cbm_jax.analyses import sweep as study
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.methods import bottleneck, labelled
from cbm_jax.runs.config import read_config

SETTINGS = {"train.epochs": 5, "train.learning_rate": 0.01, "head.nec": [2, 3]}
GRID = {
    "seed": range(2),
    "train.positive_weight": np.array([1.0, 4.0]),
    "head.l1_ratio": [0.99, 0.5],
}


def test_a_trial_is_the_run_that_train_would_give(cbm, tmp_path, planted_store):
    result = cbm_jax.sweep(planted_store, GRID, tmp_path, settings=SETTINGS, vmap=False)
    assert (len(result.trials), len(result.summary)) == (8, 4)
    last = result.trials[-1]
    changes = SETTINGS | {key: last[key] for key in GRID} | {"baselines": False}
    options = [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]
    cbm("run", "--store", planted_store, "--out", tmp_path / "run", *options)
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (last["test_2"], last["val_3"]) == (metrics["anec"]["2"], metrics["val_anec"]["3"])
    assert last["test"] == pytest.approx(metrics["anec_avg"])

    pair = [trial["val"] for trial in result.trials[-2:]]
    assert result.summary[-1]["val"] == pytest.approx(np.mean(pair))
    assert result.summary[-1]["val_std"] == pytest.approx(abs(pair[0] - pair[1]) / 2**0.5)


def test_the_test_split_has_no_say_in_the_best(tmp_path, planted):
    wrong = import_arrays(tmp_path / "store", planted | {"y_test": (planted["y_test"] + 1) % 4})
    grid = {"train.weight_decay": [1e-5, 1.0], "train.hidden_layers": [1, 0]}
    result = cbm_jax.sweep(wrong.path, grid, tmp_path, settings=SETTINGS | {"head.nec": 1})
    by_val, by_test = (max(result.summary, key=lambda row: row[s]) for s in ("val", "test"))
    assert by_val is not by_test
    assert result.best == {key: by_val[key] for key in grid}


def test_a_stopped_sweep_resumes_and_heads_share_their_layer(tmp_path, planted_store, monkeypatch):
    def sweep(out):
        return cbm_jax.sweep(planted_store, GRID, tmp_path / out, settings=SETTINGS, vmap=False)

    layers, heads, train, add_heads = [], [], labelled.train, bottleneck.sparse_heads

    def stopping(*args):
        heads.append(1)
        if len(heads) == 8 + 5:
            raise KeyboardInterrupt
        return add_heads(*args)

    monkeypatch.setattr(
        labelled, "train", lambda jobs, *a: layers.append(len(jobs)) or train(jobs, *a)
    )
    monkeypatch.setattr(bottleneck, "sparse_heads", stopping)
    whole = sweep("whole")
    with pytest.raises(KeyboardInterrupt):
        sweep("stopped")
    assert sweep("stopped") == whole
    assert (layers, len(heads)) == ([4, 4, 2], 8 + 5 + 4)


def test_the_command_writes_tables_and_a_plot(cbm, tmp_path, planted_store):
    (tmp_path / "sweep.toml").write_text(
        "[train]\nepochs = 5\n[sweep]\nfolds = 2\n[sweep.grid]\ntrain.threshold = [0.3, 0.6]\n"
    )
    options = ["--grid", "train.learning_rate=0.01,1e-3", "--nec", "2", "--store", planted_store]
    shown = cbm("sweep", tmp_path / "sweep.toml", *options, "--out", tmp_path).out
    with (tmp_path / "trials.csv").open() as file:
        assert [row["fold"] for row in csv.DictReader(file)] == ["0", "1"] * 4
    assert shown.count("±") == 4 * 2
    assert set(json.loads((tmp_path / "best.json").read_text())) == {
        "train.threshold",
        "train.learning_rate",
    }
    assert (tmp_path / "sweep.png").exists()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "nothing to sweep"),
        ({"embed.crops": [1]}, "Cannot sweep embed.crops"),
        ({"train.rate": [1]}, "no setting train.rate"),
        ({"seed": [1, 1]}, "distinct"),
        ({"seed": 3}, "valid list"),
        ({"head.l1_ratio": [0.5, 2]}, "l1_ratio = 2"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(tmp_path, planted_store, grid, message):
    with pytest.raises(cbm_jax.CbmError, match=message):
        cbm_jax.sweep(planted_store, grid, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "key"), [("threshold", "train.threshold"), ("crops", "train.crop_probability")]
)
def test_the_ablation_configs_vary_one_setting_of_the_cub_config(name, key):
    config, cub = (read_config(ROOT / "configs" / f"{n}.toml", {}) for n in (f"cub_{name}", "cub"))
    studies = {"sweep", "compare"}
    assert config.model_dump(exclude=studies) == cub.model_dump(exclude=studies)
    assert list(study.plan_sweep(config, config.sweep.grid, None)[0].values) == [key, "seed"]


@pytest.mark.filterwarnings("ignore::cbm_jax.errors.NecWarning")
def test_a_comparison_tabulates_the_necs_that_were_reached(cbm, planted_store, tmp_path):
    options = ("--methods", "probe,random", "--seeds", 0, "--nec", "3,40", "--out", tmp_path)
    table = cbm("compare", "--store", planted_store, *options).out
    assert "ANEC-3" in table
    assert "not reached" in table
    assert (tmp_path / "comparison.png").exists()
