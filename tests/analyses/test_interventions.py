"""Flips, bans and corrections, against brute force and the models' own predictions."""

import itertools
import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import judge

from cbm_jax import (
    CbmError,
    CbmWarning,
    ConceptModel,
    Head,
    ban,
    correct,
    evaluate,
    fit_at_nec,
    load,
)
from cbm_jax.analyses.corrections.display import plot_corrections
from cbm_jax.cli import main
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.models.inputs import Embeddings
from cbm_jax.models.names import Names
from cbm_jax.models.sparse.model import Parts
from cbm_jax.models.sparse.scores import InterventionValues, Scoring
from cbm_jax.nn.concept_layer import ConceptLayer
from cbm_jax.runs.reopening import Run
from cbm_jax.tasks import ONE_CLASS


def trained(store, out, method, *changes):
    sets = [f"--set={change}" for change in ("baselines=false", "head.nec=[2,3]", *changes)]
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--store", str(store), "--out", str(out), "--method", method, *sets])
    return out


@pytest.fixture(scope="module")
def run(tmp_path_factory, planted_store):
    """Trained briefly, so that its concepts have something to correct."""
    return trained(planted_store, tmp_path_factory.mktemp("run"), "vlg-cbm", "train.epochs=3")


@pytest.fixture(scope="module")
def gated(tmp_path_factory, scenes):
    return trained(scenes.path, tmp_path_factory.mktemp("gated"), "cf-cbm", "train.epochs=15")


def random_model(rng, concepts, classes=5):
    """Its features are its scores."""
    width, zeros = len(concepts), np.zeros(len(concepts), np.float32)
    weight = rng.normal(size=(classes, width)) * (rng.random((classes, width)) < 0.6)
    facts = {"lam": 1, "l1_ratio": 1, "kkt": 0, "converged": True, "steps": 0, "source_nec": 5}
    bias = np.float32(rng.normal(0, 2, classes))
    head = Head(weight=np.float32(weight), bias=bias, classes=np.arange(classes), **facts)
    switches = InterventionValues(*np.float32(rng.uniform(0.2, 1.5, (2, width)) * [[1], [-1]]))
    parts = Parts(
        ConceptLayer.from_arrays(zeros + 1), Scoring(zeros, zeros + 1), switches, {5: head}
    )
    return ConceptModel(parts, Names(list(concepts), [f"class {c}" for c in range(classes)]))


def fewest_by_brute_force(model, scores):
    """For each class that some switches lead to, the least number that does."""
    names, (on, off), head = sorted(set(model.concepts)), model.intervention_values, model.heads[5]
    states = np.array(list(itertools.product((-1, 0, 1), repeat=len(names))))
    each = states[:, [names.index(name) for name in model.concepts]]
    switched = np.select(
        [each > 0, each < 0], [np.maximum(on, scores), np.minimum(off, scores)], scores
    )
    best = (switched @ head.weight.T + head.bias).argmax(axis=1)
    return {model.classes[c]: abs(states[best == c]).sum(axis=1).min() for c in set(best)}


@pytest.mark.parametrize("concepts", ["abcdefg", "abcdeab"], ids=["distinct", "repeated"])
def test_flips_are_as_short_as_brute_force_finds(concepts, capfd):
    rng, sizes = np.random.default_rng(0), set()
    for _ in range(6):
        model, X = random_model(rng, concepts), np.float32(rng.normal(size=(5, 7)))
        fewest, before = [fewest_by_brute_force(model, row) for row in X], model.predict(X)
        for to in (None, *model.classes):
            for i, flip in enumerate(model.flip(X, to=to)):
                wanted = {to} if to else set(model.classes) - {before[i]}
                least = min((n for label, n in fewest[i].items() if label in wanted), default=None)
                assert (None if flip is None else len(flip)) == least
                assert flip is None or model.predict(X, values=flip)[i] in wanted
                sizes.add(least)
    assert {None, 0, 1, 2, 3} <= sizes
    assert capfd.readouterr().out == ""


def test_a_flip_starts_from_the_set_concepts_and_keeps_them():
    rng = np.random.default_rng(1)
    model, X = random_model(rng, "pqrstuv"), np.float32(rng.normal(size=(20, 7)))
    favourite = Counter(name for flip in model.flip(X) for name in flip or ()).most_common(1)[0][0]
    values = {favourite.upper(): 0.0}
    before, flips = model.predict(X, values=values), model.flip(X, values=values)
    assert sum(map(bool, flips)) > 10
    for i in np.flatnonzero(flips):
        assert favourite not in flips[i]
        assert model.predict(X, values=values | flips[i])[i] != before[i]
    assert model.flip(X[:1], values=dict.fromkeys("pqrstuv", True)) == [None]
    with pytest.raises(CbmError, match="Did you mean 'class 1'"):
        model.flip(X, to="clas 1")


@pytest.mark.parametrize("mode", ["draws", "probabilities"])
def test_many_interventions_at_once_give_the_gated_models_logits(gated, scenes, mode):
    model = load(gated).with_inference(mode)
    names = model.names.concepts
    states = np.random.default_rng(0).choice([-1, 0, 0, 1], (3, len(names))).astype(np.int8)
    (image,) = model.batches(Embeddings(scenes.features[[7]], scenes.patches[[7]]))
    for state, logits in zip(states, image.logits_under("low", states[None])[0], strict=True):
        values = {name: bool(own > 0) for name, own in zip(names, state, strict=True) if own}
        expected = model.logits(scenes.features[[7]], scenes.patches[[7]], values=values)
        np.testing.assert_allclose(logits, expected[0], atol=1e-4)


@pytest.mark.parametrize("to", [None, "kind 3"])
def test_gated_flips_flip(gated, scenes, to):
    model, values, found = load(gated), {"trait 9": False}, []
    for i in range(6):
        inputs = scenes.features[[i]], scenes.patches[[i]]
        (flip,) = model.flip(*inputs, to=to, values=values)
        if flip is not None:
            before, after = (model.predict(*inputs, values=values | v)[0] for v in ({}, flip))
            assert after == to if to else after != before
            assert "trait 9" not in flip
            found.append(flip)
    assert sum(map(bool, found)) >= 4


def test_a_ban_refits_the_heads_on_the_other_concepts(cbm, run, tmp_path):
    source, first, second = Run(run), tmp_path / "first", tmp_path / "second"
    heaviest = int(abs(source.model.heads[3].weight).sum(axis=0).argmax())
    assert f"without 'part {heaviest}'" in cbm("ban", run, f"Part {heaviest}", "--out", first).out

    model, train = load(first), source.splits.for_training()[0]
    X, y = train.features, train.class_indices
    label = train.concept_labels[:, heaviest]
    direction = np.linalg.lstsq(np.column_stack([label, np.eye(4)[y]]), X)[0][0]
    blind = X - np.outer((X - X.mean(axis=0)) @ direction, direction) / (direction @ direction)
    scores = np.delete(source.model.concept_scores(blind), heaviest, axis=1)
    assert model.concepts == [f"part {k}" for k in range(12) if k != heaviest]
    np.testing.assert_allclose(model.concept_scores(train.features), scores, atol=1e-4)
    for nec, expected in fit_at_nec(scores, y, [2, 3]).items():
        assert model.heads[nec].nec == nec
        own = replace(model.heads[nec], classes=np.arange(4))
        assert judge(scores, y, own).objective == pytest.approx(
            judge(scores, y, expected).objective, rel=0.01
        )
    test = source.test
    accuracy = np.mean(model.predict(test.features) == test.labels)
    assert json.loads((first / "metrics.json").read_text())["accuracy"] == pytest.approx(accuracy)
    assert f"part {heaviest}," not in (first / "concepts.csv").read_text()

    again = ban(first, model.concepts[0], second)
    assert again.concepts == model.concepts[1:]
    assert Run(second).record["banned"] == [f"part {heaviest}", model.concepts[0]]
    np.testing.assert_array_equal(again.intervention_values.on, model.intervention_values.on[1:])
    assert "banned" not in Run(run).record

    for arguments, message in (
        ([run, "part 1", "--out", first], "already holds a run"),
        ([run, "part 1", "--out", run, "--overwrite"], "makes a new run"),
        ([first, f"part {heaviest}", "--out", tmp_path / "x"], "no concept"),
        ([first, *model.concepts, "--out", tmp_path / "x"], "not all 11"),
    ):
        assert message in cbm("ban", *arguments, status=2).err


def test_a_banned_run_is_not_taken_for_the_one_that_its_settings_give(cbm, run, tmp_path):
    cbm("ban", run, "part 0", "--out", tmp_path)
    assert "'part 0' banned" in cbm("run", "--out", tmp_path, status=2).err


def test_a_ban_drops_the_dense_head(planted_store, planted, tmp_path):
    probe = trained(planted_store, tmp_path / "probe", "probe")
    with pytest.warns(CbmWarning, match="dense head"):
        model = ban(probe, [f"feature {k}" for k in range(5)], tmp_path / "banned")
    X = planted["X_test"]
    np.testing.assert_array_equal(model.logits(X), model.logits(X + 9 * (np.arange(16) < 5)))
    with pytest.raises(CbmError, match="no head at NEC dense"):
        load(tmp_path / "banned").predict(X, "dense")


def test_a_ban_is_refused_where_no_head_can_be_refitted(cbm, run, tmp_path):
    lm4cv, record = shutil.copytree(run, tmp_path / "lm4cv"), Run(run).record
    record["config"] |= {"method": "lm4cv", "train": {}}
    del record["checksum"]  # as for any edit by hand
    (lm4cv / "run.json").write_text(json.dumps(record))
    assert "dictionaries" in cbm("ban", lm4cv, "part 1", "--out", tmp_path / "x", status=2).err
    assert not (tmp_path / "x").exists()


def test_a_ban_of_gates_is_as_if_they_were_shut(cbm, gated, scenes, tmp_path):
    names, inputs = ["trait 1", "trait 7", "kind 2"], (scenes.features, scenes.patches)
    cbm("ban", gated, *names, "--out", tmp_path)
    before, after = (load(folder).with_inference("probabilities") for folder in (gated, tmp_path))
    assert set(before.names.concepts) - set(after.names.concepts) == set(names)
    expected = before.logits(*inputs, values=dict.fromkeys(names, False))
    np.testing.assert_allclose(after.logits(*inputs), expected, atol=1e-4)
    assert abs(expected - before.logits(*inputs)).max() > 0.1
    assert "jaccard_class_low" in json.loads((tmp_path / "metrics.json").read_text())


def test_a_model_and_its_arrays_get_the_ban_and_the_corrections_of_their_run(
    run, planted_data, tmp_path
):
    model, test = load(run), planted_data.test
    of_model, of_run = ban(model, "part 3", data=planted_data.train), ban(run, "part 3", tmp_path)
    np.testing.assert_array_equal(of_model.logits(test), of_run.logits(test))
    assert evaluate(of_model, test).concepts["count"] == 11
    assert correct(model, planted_data) == correct(run)
    with pytest.raises(CbmError, match="training examples as `data`"):
        ban(model, "part 3")


def test_corrections_lead_from_the_model_to_the_true_concepts(cbm, run, planted):
    shown = cbm("correct", run).out
    result, model = json.loads((run / "corrections.json").read_text()), load(run)
    X, y = planted["X_test"], planted["y_test"]
    before = np.mean(model.predict(X) == np.array(model.classes)[y])
    truths = (dict(zip(model.concepts, row, strict=True)) for row in planted["C_test"])
    predicted = [model.predict(X[[i]], values=values)[0] for i, values in enumerate(truths)]
    after = np.mean(predicted == np.array(model.classes)[y])
    assert before != after
    assert result["corrected"][-1] == model.heads[3].weight.any(axis=0).sum()
    for curve in result["overwriting"].values():
        assert (curve[0], curve[-1]) == pytest.approx((before, after))
    assert result["accuracy"] == result["as_evidence"] != result["overwriting"]
    assert f"{after:.2%}" in shown
    assert (run / "corrections.png").stat().st_size
    assert correct(run, seed=1)["overwriting"]["random"] != result["overwriting"]["random"]


def test_the_uncertain_order_corrects_the_score_nearest_even_odds(run, planted):
    model, X, y = load(run), planted["X_test"], planted["y_test"]
    distance, used = abs(model.concept_probabilities(X) - 0.5), model.heads[3].weight.any(axis=0)
    predicted = [
        model.predict(X[[i]], values={f"part {k}": planted["C_test"][i, k]})[0]
        for i, k in enumerate(np.where(used, distance, np.inf).argmin(axis=1))
    ]
    expected = np.mean(predicted == np.array(model.classes)[y])
    assert correct(run)["overwriting"]["uncertain"][1] == pytest.approx(expected)


def test_influence_is_where_likely_classes_disagree_about_a_doubtful_concept():
    weight = np.array([[5.0, 0, 1, 2], [5, 0, -1, -2], [0, 9, 0, 0]])
    scores = np.array([[0.9, -0.9, 0, 0], [0.9, -0.9, -0.5, 1]])
    doubt = 1 - scores**2  # the expected squared move to -1 or 1
    influence = ONE_CLASS.influence(scores @ weight.T, weight) * doubt
    assert influence.argmax(axis=1).tolist() == [3, 2]


def test_many_concepts_are_plotted_on_a_logarithmic_axis(tmp_path):
    counts = [0, 1, 5, 50, 312]
    result = {"nec": "dense", "corrected": counts, "accuracy": {"random": np.linspace(0.5, 1, 5)}}
    plot_corrections(result, tmp_path / "curve.svg")
    labels = re.findall(r">(\d+)</text>", (tmp_path / "curve.svg").read_text())
    assert labels == ["0", "1", "3", "10", "30", "100", "300"]


def test_no_order_sees_the_class(run):
    """Were every image of one class in turn, the same predictions would be right just once."""
    model, test = load(run), Run(run).test
    relabelled = [test.with_(source_labels=0 * test.source_labels + label) for label in range(4)]
    curves = [correct(model, data, nec=3) for data in relabelled]
    np.testing.assert_allclose(sum(np.array([*c["accuracy"].values()]) for c in curves), 1)


def test_corrections_of_gates(cbm, gated, scenes):
    result, model, rows = correct(gated), load(gated), Run(gated).test.rows
    inputs, y = (scenes.features[rows], scenes.patches[rows]), scenes.y[rows]
    before = np.mean(model.predict(*inputs) == np.array(model.classes)[y])
    network, inference = model.module(), model.inference
    readings = network.read({"high": inputs[0][:, None], "low": inputs[1]})
    best_patch = np.arange(4)[:, None] == readings["low"].scores.argmax(axis=1)[:, None]
    bars = [
        inference.thresholds(level, readings[level].gate_logits.shape[1:])
        for level in ("high", "low")
    ]
    logits = 0
    for high, low in zip(*bars, strict=True):
        shown = ((readings["low"].gate_logits > low) | best_patch) & scenes.present[rows, None]
        indicators = {"high": 1.0 * (readings["high"].gate_logits > high), "low": 1.0 * shown}
        logits += network.decide(readings, indicators)["low"].logits
    after = np.mean(np.asarray(logits).argmax(axis=1) == y)
    assert before != after
    for curve in result["overwriting"].values():
        assert (curve[0], curve[-1]) == pytest.approx((before, after))
    assert "Leave out --nec" in cbm("correct", gated, "--nec", 5, status=2).err


def test_missing_labels_are_not_corrected(cbm, run, planted, planted_store, tmp_path):
    store, copy = shutil.copytree(planted_store, tmp_path / "store"), tmp_path / "run"
    model = load(shutil.copytree(run, copy))
    name = model.concepts[abs(model.heads[3].weight).sum(axis=0).argmax()]
    rows = "".join(f"test/{i},1\n" for i in range(100))
    (tmp_path / "truth.csv").write_text(f"path,{name}\n{rows}")
    shown = cbm("correct", copy, "--truth", tmp_path / "truth.csv", "--store", store)
    assert "100 of 200 test images" in shown.out
    X, result = planted["X_test"], json.loads((copy / "corrections.json").read_text())
    predicted = [*model.predict(X[:100], values={name: True}), *model.predict(X[100:])]
    expected = np.mean(predicted == np.array(model.classes)[planted["y_test"]])
    assert result["corrected"] == [0, 1]
    assert result["overwriting"]["random"][1] == pytest.approx(expected)


def test_corrections_need_labels_of_test_images(cbm, planted, tmp_path):
    store = import_arrays(tmp_path / "store", {k: v for k, v in planted.items() if k != "C_test"})
    own = trained(store.path, tmp_path / "run", "vlg-cbm", "train.epochs=3")
    assert "No test image has a true label" in cbm("correct", own, status=2).err
