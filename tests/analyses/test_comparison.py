"""A paper's figures from one comparison, and what a change of model broke."""

import csv
import json
import shutil
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import planted_arrays, splits_from
from matplotlib.axes import Axes
from PIL import Image
from sklearn.metrics import f1_score, recall_score

import cbm_jax
from cbm_jax import CbmError
from cbm_jax.analyses.comparison.plots import plot_compared_corrections
from cbm_jax.analyses.comparison.results import Comparison
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.runs.config import config_of
from cbm_jax.runs.kept import folder_names
from cbm_jax.runs.runs import train_config

pytestmark = pytest.mark.filterwarnings("ignore::cbm_jax.CbmWarning")

PARTS, CLASSES = [f"part {k}" for k in range(12)], ["ant", "bee", "cat", "dog"]
QUICK = {"epochs": 5, "learning_rate": 0.02}
OURS = {"method": "vlg-cbm", "train": QUICK}


def compare(store, out, rows, seeds=(0,)):
    return cbm_jax.compare(store, rows, out, seeds=seeds, settings={"head.nec": [1, 2]})


def trained(store, out, **settings):
    config = config_of(None, settings | {"store": store, "out": out, "nec": [2]})
    return train_config(config, overwrite=False).path


def words_in(svg):
    return [text.text for text in ElementTree.parse(svg).findall(".//{*}text")]


@pytest.fixture(scope="module")
def paper(planted_store, tmp_path_factory):
    out = tmp_path_factory.mktemp("paper")
    return out, compare(planted_store, out, {"ours, v/2": OURS, "random": {}}, (0, 1))


def test_a_kept_model_is_a_run_with_the_tables_figures_and_curves(cbm, paper, tmp_path):
    out, found = paper
    folders = [f"models/{row}/seed-{seed}" for row in ("ours-v-2", "random") for seed in (0, 1)]
    with (out / "runs.csv").open() as file:
        assert [row["model"] for row in csv.DictReader(file)] == folders
    run = shutil.copytree(out / folders[1], tmp_path / "run")
    alone = cbm_jax.correct(run)
    for way in ("overwriting", "as_evidence"):
        asked = {"seed": 1, "taken": way, "order": "uncertain"}.items()
        curve = [row["accuracy"] for row in found.corrections if asked <= row.items()]
        assert curve == alone[way]["uncertain"]
    assert {row["name"] for row in found.corrections} == {"ours, v/2"}
    cbm("evaluate", run, "--no-baselines")
    assert json.loads((run / "metrics.json").read_text())["anec"]["1"] == found.runs[1]["anec_1"]
    assert "corrections.svg" in cbm("report", run, "--figures", tmp_path, "--format", "svg").out


def test_the_files_have_every_nec_and_every_format(paper):
    out, found = paper
    by_seed = 100 * np.array([[row["anec_1"], row["anec_2"]] for row in found.runs[2:]])
    pairs = zip(by_seed.mean(axis=0), by_seed.std(axis=0, ddof=1), strict=True)
    cells = " & ".join(rf"{mean:.2f} $\pm$ {deviation:.2f}" for mean, deviation in pairs)
    assert f"random & {cells} & " in (out / "comparison.tex").read_text()
    for stem in ("comparison", "comparison-corrections"):
        assert Image.open(out / f"{stem}.png").width > 600
        assert b"/Type3" not in (out / f"{stem}.pdf").read_bytes()
        assert "ours, v/2" in words_in(out / f"{stem}.svg")


def test_a_band_is_one_deviation_and_a_short_curve_stays_level(tmp_path, monkeypatch):
    about = {"name": "a", "nec": 5, "counted": "concepts", "taken": "overwriting"}
    points = [(0, 0, 0.2), (0, 1, 0.4), (1, 0, 0.4), (1, 1, 0.4), (1, 2, 0.8)]
    rows = [
        about | {"order": "random", "seed": s, "corrected": n, "accuracy": a} for s, n, a in points
    ]
    bands = []
    monkeypatch.setattr(Axes, "fill_between", lambda _, *band, **__: bands.append(band))
    found = Comparison(summary=[about], runs=[], corrections=rows)
    plot_compared_corrections(found, tmp_path / "a.svg")
    mean, deviation = np.array([0.3, 0.4, 0.6]), np.array([0.1, 0, 0.2]) * np.sqrt(2)
    np.testing.assert_allclose(bands, [[[0, 1, 2], mean - deviation, mean + deviation]])


def test_a_run_is_done_only_while_its_own_model_is_there(planted_store, tmp_path, monkeypatch):
    monkeypatch.setattr("cbm_jax.runs.studies.plot_comparison", lambda *_: None)  # for speed

    def checkpoint(width):
        compare(planted_store, tmp_path, {"random": {"train.width": width}})
        assert len(cbm_jax.load(run).concepts) == width
        return json.loads((run / "run.json").read_text())["checkpoint"]

    run = tmp_path / "models/random/seed-0"
    first, again, _, back = map(checkpoint, (12, 12, 8, 12))
    assert first == again != back
    cbm_jax.load(run).save(run, overwrite=True)
    with pytest.raises(CbmError, match="which no comparison made"):
        checkpoint(12)


def test_every_row_has_a_folder_of_its_own():
    names = folder_names(["cdm", "CDM*", "../..", "a/b"])
    assert list(names.values()) == ["cdm", "CDM_", "row", "a-b"]


def test_a_grid_has_each_rows_reasons_for_each_image(cbm, paper, planted_data, tmp_path):
    out, _ = paper
    grid = tmp_path / "grid.svg"
    cbm("grid", out, "--image", "test/3", "--image", "test/6", "--top", 2, "--out", grid)
    words, test = words_in(grid), planted_data.test[[3, 6]]
    assert {"ours, v/2", "random", "dog", "cat"} <= {*words}
    for row in ("ours-v-2", "random"):
        whys = cbm_jax.load(out / f"models/{row}/seed-0").explain(test, top=2)
        for why, truth in zip(whys, ("dog", "cat"), strict=True):
            assert f"{'✓' if why.label == truth else '✗'} {why.text}" in words
            bars = [(reason.text, f"{reason.contribution:+.2f}") for reason in why.reasons]
            assert {*pairwise(words)} >= {*bars} != set()
    for options, message in [
        (("--out", tmp_path / "grid.doc"), "must end in .png"),
        (("--out", grid, "--image", "train/0"), "neither a file nor a test image"),
    ]:
        assert message in cbm("grid", out, *options, status=2).err


@pytest.fixture(scope="module")
def old_run(planted, tmp_path_factory):
    """Before dogs and four concepts were added. Its test images are in another order."""
    root, arrays = tmp_path_factory.mktemp("old"), {}
    for split in ("train", "test"):
        rows = np.flatnonzero(planted[f"y_{split}"] < 3)[::-1]
        X, y, C = (planted[f"{letter}_{split}"][rows] for letter in "XyC")
        arrays |= {f"X_{split}": X, f"y_{split}": y, f"C_{split}": C[:, :8]}
    store = import_arrays(root / "store", arrays, PARTS[:8], CLASSES[:3])
    return trained(store.path, root / "run", **OURS)


def test_a_diff_lists_what_got_worse_when_classes_and_concepts_were_added(
    cbm, old_run, paper, planted, planted_data
):
    runs = old_run, paper[0] / "models/ours-v-2/seed-0"
    old, new = map(cbm_jax.load, runs)
    y = np.array(CLASSES)[planted["y_test"]]
    was, now, shared = old.predict(planted["X_test"]), new.predict(planted["X_test"]), y != "dog"
    found = json.loads(cbm("diff", *runs, "--json").out)

    worse = np.flatnonzero((was == y) & (now != y))
    assert len(worse)
    listed = [(row["image"], row["true"], row["new"]) for row in found["worse_images"]]
    assert listed == [(f"test/{at}", [y[at]], [now[at]]) for at in worse]
    assert found["fixed"] == (shared & (was != y) & (now == y)).sum()
    assert found["accuracy"] == {"old": (was == y)[shared].mean(), "new": (now == y)[shared].mean()}
    assert found["added"] == {"classes": ["dog"], "concepts": PARTS[8:]}
    assert found["new_classes"] == [
        {"class": "dog", "images": 50, "recall": (now == y)[~shared].mean()}
    ]
    recall, f1 = (
        np.array(
            [score(y[shared], p[shared], labels=CLASSES[:3], average=None) for p in (was, now)]
        )
        for score in (recall_score, f1_score)
    )
    fell = np.flatnonzero((recall[1] < recall[0]) | (f1[1] < f1[0]))
    figures = {row["class"]: list(row.values())[2:6] for row in found["worse_classes"]}
    assert figures == {CLASSES[k]: pytest.approx([*recall[:, k], *f1[:, k]]) for k in fell} != {}
    assert f"test/{worse[0]}\n  {y[worse[0]]} → {now[worse[0]]}: " in cbm("diff", *runs).out

    assert cbm_jax.diff(old, new, planted_data).worse_classes == found["worse_classes"]
    table = cbm_jax.compare(planted_data, {"old": old, "new": new}).summary
    assert [row["anec_2"] for row in table] == pytest.approx(list(found["accuracy"].values()))
    assert table[1]["tested_without"] == "'dog'"


def test_a_diff_needs_images_that_both_were_tested_on(old_run, tmp_path):
    store = import_arrays(tmp_path / "store", planted_arrays(seed=1), PARTS, CLASSES)
    other = trained(store.path, tmp_path / "run", method="random")
    with pytest.raises(CbmError, match="no test image in common"):
        cbm_jax.diff(old_run, other)
    moved = store.path.rename(tmp_path / "moved")
    assert cbm_jax.diff(other, other, store=moved).worse_images == []
    strangers = splits_from(planted_arrays(), PARTS, list("wxyz"))
    with pytest.raises(CbmError, match="No test image is of a class that all the models have"):
        cbm_jax.diff(old_run, old_run, strangers)
