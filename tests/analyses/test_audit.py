"""The audit, against planted concepts and planted leaks."""

import json
import re

import numpy as np
import pytest
from helpers import trial_of
from scipy.stats import f_oneway

import cbm_jax
from cbm_jax.analyses.audit import controls
from cbm_jax.analyses.audit.controls import compare_accuracies
from cbm_jax.analyses.audit.verdict import on_accuracy
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.methods import vlg
from cbm_jax.metrics import leakage

QUICK = ["--nec", 2, "--set", "train.epochs=15", "--set", "train.learning_rate=0.01"]
NAMES = [f"{kind} {c}" for kind in ("real", "leak", "always") for c in range(4)]


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    """A `real` concept shows in the features. A `leak` is a coin that only its class may toss, and
    `always` is the class itself."""
    rng, y = np.random.default_rng(0), np.arange(2400) % 4
    own = y[:, None] == np.arange(4)
    real = rng.random(own.shape) < np.where(own, 0.7, 0.2)
    labels = np.hstack([real, own & (rng.random(own.shape) < 0.5), own])
    X = np.hstack([real, own]) + 0.3 * rng.normal(size=(len(y), 8))
    arrays = {
        f"{letter}_{split}": array[rows]
        for letter, array in zip("XyC", (X, y, labels), strict=True)
        for split, rows in (("train", slice(800)), ("test", slice(800, None)))
    }
    return import_arrays(tmp_path_factory.mktemp("leaky") / "store", arrays, NAMES).path, labels


def test_the_audit_tells_real_concepts_from_renamed_class_logits(cbm, leaky, tmp_path):
    cbm("train", "--store", leaky[0], "--out", tmp_path, *QUICK)
    shown = " ".join(cbm("audit", tmp_path).out.split())
    audit = json.loads((tmp_path / "audit.json").read_text())
    verdicts = [concept["verdict"] for concept in audit["concepts"]]
    assert verdicts == ["concept"] * 4 + ["class detector"] * 4 + ["undecided"] * 4
    assert "not the picture. That is true of 4 of 12 concepts" in shown
    assert "4 with the same label throughout each class" in shown
    assert "no evidence that the concepts mean anything" in shown
    row = audit["anec"]["2"]
    assert row["random"]["gap"] == pytest.approx(
        row["model"]["accuracy"] - row["random"]["accuracy"]
    )
    assert row["random"]["gap_interval"][0] > 0
    assert sum(count for _, count in audit["weights_by_class"]) == 2 * 4
    assert 1 <= audit["ncc"] <= max(count for _, count in audit["weights_by_class"])


def test_the_audit_reuses_the_runs_random_baseline(cbm, leaky, tmp_path, monkeypatch):
    cbm("run", "--store", leaky[0], "--out", tmp_path, *QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(controls, "random_like", None)
        reused = cbm_jax.audit(tmp_path).anec["2"]["random"]
    refitted = cbm_jax.audit(cbm_jax.load(tmp_path), cbm_jax.load_data(leaky[0]))
    assert reused == refitted.anec["2"]["random"]


def test_true_labels_judge_the_detector(cbm, tmp_path, planted):
    """The detector's scores are the truth plus noise, and one image in five has no true label."""
    rng, truth = np.random.default_rng(0), planted["C_train"]
    scores = np.clip(0.25 + 0.5 * truth + 0.2 * rng.normal(size=truth.shape), 0, 1)
    arrays = {k: v for k, v in planted.items() if k != "C_test"} | {"C_train": scores}
    store = import_arrays(tmp_path / "store", arrays)
    known = np.arange(len(truth)) % 5 > 0
    lines = [f"train/{i}," + ",".join(map(str, 1 * truth[i])) for i in np.flatnonzero(known)]
    header = ",".join(["path", *store.entries("labels")[0].recipe["concepts"]])
    (tmp_path / "truth.csv").write_text("\n".join([header, *lines]))
    cbm("train", "--out", tmp_path, *QUICK)
    audit = json.loads(cbm("audit", tmp_path, "--truth", tmp_path / "truth.csv", "--json").out)
    assert len(audit["detector"]) > 3
    assert not store.entries("truth")
    for row in audit["detector"]:
        found = np.float32(scores[known]) > row["threshold"]
        assert row["precision"] == pytest.approx(truth[known][found].mean())
        assert row["recall"] == pytest.approx(found[truth[known]].mean())


def test_a_run_without_labels_is_told_that_nothing_can_decide(cbm, leaky, tmp_path):
    cbm("train", "--store", leaky[0], "--out", tmp_path, "--method", "probe", "--nec", 2)
    assert "There are no concept labels" in cbm("audit", tmp_path).out
    assert "Choose --labels" in cbm("audit", tmp_path, "--labels", "other", status=2).err


@pytest.mark.filterwarnings("ignore:Dropped")
def test_the_control_keeps_each_class_its_concepts_and_no_picture_its_own():
    task = vlg.task(trial_of(cbm_jax.load_data()))
    before, after = (
        np.vstack([each.labels.present.toarray(), each.crops.present.toarray()])
        for each in (task, task.shuffled_within_classes())
    )
    rows, labels = task.trial.train.rows, task.trial.train.source_labels
    for examples, y in (
        (rows, labels[rows]),
        (np.arange(700, len(before)), labels[task.crops.row]),
    ):
        for own in (examples[y == label] for label in range(10)):
            np.testing.assert_array_equal(before[own].sum(axis=0), after[own].sum(axis=0))
        mixed = [
            leakage.within_class_auc(a, b, y).auc
            for a, b in zip(after[examples].T, before[examples].T, strict=True)
        ]
        assert np.nanmean(mixed) == pytest.approx(0.5, abs=0.03)


def test_a_control_that_falls_short_is_compared_at_its_largest_nec():
    correct = {
        "model": {"5": np.ones(50, int), "10": np.ones(50, int)},
        "control": {"4": np.arange(50) % 2},
    }
    table = compare_accuracies(correct, "5", seed=0)
    assert (table["5"]["control"].nec, table["5"]["control"].gap) == (4, 0.5)
    assert "control" not in table["10"]
    (sentence,) = on_accuracy(table["5"], "5")
    assert re.search(r"^It is better .* class, at NEC 4: the gap is \+50.0 .* own image", sentence)


@pytest.mark.parametrize(
    ("variance", "auc", "expected"),
    [
        (0.9, 0.80, "concept"),
        (0.2, 0.51, "class detector"),
        (0.9, 0.56, "class detector"),
        (0.2, 0.56, "undecided"),
        (0.2, 0.10, "undecided"),
        (0.0, 0.50, "no signal"),
    ],
)
def test_verdicts(variance, auc, expected):
    assert leakage.verdict(variance, leakage.WithinClass(1000, auc, 0.01)) == expected


def test_the_measures_against_brute_force_and_anova():
    rng = np.random.default_rng(0)
    y, present = rng.integers(5, size=90) * 3, rng.random(90) < 0.3
    score = (y / 4 + present + rng.normal(size=90)).round()
    pairs = (y[:, None] == y) & present[:, None] & ~present
    order = (1 + np.sign(score[:, None] - score)) / 2
    found = leakage.within_class_auc(score, present, y)
    assert found[:2] == (pairs.sum(), pytest.approx(order[pairs].mean()))
    chance = [leakage.within_class_auc(rng.random(90), present, y).auc for _ in range(400)]
    assert found.error == pytest.approx(np.std(chance), rel=0.1)
    f = f_oneway(*(score[y == label] for label in set(y))).statistic
    assert leakage.class_variance(score, y) == pytest.approx(4 * (f - 1) / (4 * f + 85))


def test_the_bootstrap_gives_the_binomial_interval():
    right = (np.arange(1000) < 800)[:, None]
    half = 1.96 * np.sqrt(0.8 * 0.2 / 1000)
    np.testing.assert_allclose(
        leakage.bootstrap_intervals(1 * right, 0)[:, 0], [0.8 - half, 0.8 + half], atol=3e-3
    )


def test_a_model_and_its_arrays_get_the_audit_of_their_run(
    cbm, planted_store, planted_data, tmp_path
):
    cbm("train", "--store", planted_store, "--out", tmp_path, *QUICK)
    of_run, of_model = cbm_jax.audit(tmp_path), cbm_jax.audit(cbm_jax.load(tmp_path), planted_data)
    assert (of_model.verdict, of_model.anec) == (of_run.verdict, of_run.anec)
    assert of_model.concepts == of_run.concepts


def test_the_audit_of_gates_tells_true_labels_from_shuffled_ones(scenes):
    splits = scenes.splits()
    model = cbm_jax.fit(splits.train, "cf-cbm", epochs=60)
    found = cbm_jax.audit(model, splits)
    assert (found.classifier, found.nec, list(found.anec)) == ("low", None, ["high", "low"])
    assert found.anec["low"]["model"].accuracy == cbm_jax.evaluate(model, splits.test).accuracy_low
    assert "the same gates on random texts" in found.verdict[0]
    assert np.median([concept.within_class_auc for concept in found.concepts]) > 0.8
    same_class = np.roll(scenes.present, 6, axis=0)
    found = cbm_jax.audit(model, scenes.splits(concept_labels=same_class))
    assert np.median([concept.within_class_auc for concept in found.concepts]) < 0.6
