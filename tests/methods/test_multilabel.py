"""Several labels an image, on planted labels that each follow from two concepts."""

import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

import cbm_jax as cbm

LABELS, CONCEPTS = ["rust", "mould", "blight"], [f"sign {k}" for k in range(6)]
DIRECTIONS = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12)))[0][:6]
OWN = np.eye(3).repeat(2, axis=1)  # label k follows from the concepts 2k and 2k + 1
QUICK = {"nec": (1, 2), "epochs": 15, "learning_rate": 0.01}


def planted(rows, seed):
    """A tenth of the labels are unknown."""
    rng = np.random.default_rng(seed)
    C = rng.random((rows, 6)) < 0.35
    Y = rng.random((rows, 3)) < expit(5 * C @ OWN.T - [3, 7, 5])
    X = C @ DIRECTIONS + 0.2 * rng.normal(size=(rows, 12)) + 0.2
    return cbm.ConceptData(
        labels=np.where(rng.random(Y.shape) < 0.1, np.nan, Y),
        classes=LABELS,
        concept_labels=C,
        concepts=CONCEPTS,
        features=X,
        embeddings=X,
        tokens=np.tile(X[:, None, None], (1, 2, 2, 1)),
        texts=DIRECTIONS,
        class_attributes=OWN,
    )


@pytest.fixture(scope="module")
def data():
    return cbm.Splits(train=planted(500, 1), val=planted(200, 2), test=planted(300, 3))


@pytest.fixture(scope="module")
def model(data):
    return cbm.fit(data, "supervised", **QUICK)


def known(data, *matrices):
    """For each label, its known values and the same rows of each matrix."""
    for k, y in enumerate(data.labels.T):
        yield [column[~np.isnan(y)] for column in (y, *(matrix[:, k] for matrix in matrices))]


def test_each_label_finds_its_own_concepts(model, data):
    assert model.multilabel
    assert ((model.heads[2].weight > 0) == OWN).all()
    p = model.predict_proba(data.test, 2)
    logits = model.heads[2].logits(model.concept_scores(data.test))
    np.testing.assert_allclose(p, expit(model.calibration("2")(logits)), 1e-4)
    assert (model.predict(data.test, 2) == (p > model.thresholds(2))).all()
    traced = jax.jit(lambda model, x: model.predict(x, 2))(model, data.test.features)
    assert (traced == model.predict(data.test, 2)).all()


def test_the_figures_are_scikit_learns(model, data):
    result = cbm.evaluate(model, data, baselines=True)
    for nec in (1, 2):
        columns = list(
            known(data.test, model.logits(data.test, nec), model.predict(data.test, nec))
        )
        auroc = [roc_auc_score(y, z) for y, z, _ in columns]
        precision = [average_precision_score(y, z) for y, z, _ in columns]
        f1 = [f1_score(y, predicted) for y, _, predicted in columns]
        assert result.auroc_by_nec[nec] == pytest.approx(np.mean(auroc))
        assert result.average_precision_by_nec[nec] == pytest.approx(np.mean(precision))
        assert result.macro_f1_by_nec[nec] == pytest.approx(np.mean(f1))
    assert [row.auroc for row in result.labels] == pytest.approx(auroc)
    assert result.auroc > result.baselines.random.auroc + 0.05
    assert abs(result.auroc - result.baselines.probe.auroc) < 0.03
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["labels"][0]["label"] == "rust"


def test_thresholds_are_the_best_on_validation(model, data):
    for y, z, predicted in known(data.val, model.logits(data.val), model.predict(data.val)):
        assert f1_score(y, predicted) == pytest.approx(max(f1_score(y, z >= t) for t in z[y == 1]))
    with pytest.warns(cbm.CbmWarning, match="both values of 'mould'"):
        other = model.with_thresholds(data.val[data.val.labels[:, 1] != 1])
    assert other.thresholds()[1] == 0.5


def test_every_label_is_explained(model, data):
    logits, predicted = model.logits(data.test[:20]), model.predict(data.test[:20])
    for row, why in enumerate(model.explain(data.test[:20], top=1)):
        assert why.labels == list(itertools.compress(LABELS, predicted[row]))
        assert why.present == bool(why.labels)
        for k, each in enumerate(why.each):
            total = each.reasons[0].contribution + each.remainder + each.bias
            assert [total, each.logit] == pytest.approx([logits[row, k]] * 2, abs=1e-4)
            assert each.probability == pytest.approx(expit(model.calibration("2")(logits)[row, k]))
            assert each.reasons[0].concept in CONCEPTS[2 * k : 2 * k + 2]


@pytest.mark.parametrize("to", [None, "mould"])
def test_flips_are_the_fewest_that_change_a_label(model, data, to):
    test, columns = data.test[:12], slice(None) if to is None else [1]
    now, fewest = model.predict(test)[:, columns], np.full(12, 9)
    for names in itertools.chain(*(itertools.combinations(CONCEPTS, count) for count in (2, 1))):
        for states in itertools.product([False, True], repeat=len(names)):
            after = model.predict(test, values=dict(zip(names, states, strict=True)))
            fewest[(after[:, columns] != now).any(axis=1)] = len(names)
    flips = model.flip(test, to=to)
    assert list(map(len, flips)) == fewest.tolist()
    for row, flip in enumerate(flips):
        assert (model.predict(test[[row]], values=flip)[0, columns] != now[row]).any()


def test_corrections_end_at_the_true_concepts(model, data):
    curve = cbm.correct(model, data.test)["accuracy"]["influential"]
    on, off = model.intervention_values
    own = model.concept_scores(data.test)
    scores = np.where(data.test.concept_labels == 1, np.maximum(own, on), np.minimum(own, off))
    p = expit(model.calibration("2")(model.heads[2].logits(scores)))
    right = np.concatenate([y == own for y, own in known(data.test, p > model.thresholds())])
    assert [curve[0], curve[-1]] == pytest.approx(
        [cbm.evaluate(model, data.test).accuracy, right.mean()]
    )


def test_saving_and_banning_keep_thresholds(model, data, tmp_path):
    model.save(tmp_path / "model")
    assert (cbm.load(tmp_path / "model").thresholds(1) == model.thresholds(1)).all()
    with pytest.warns(cbm.CbmWarning, match="dense head"):
        narrower = cbm.ban(cbm.fit(data, "probe", nec=2), ["feature 0"], data=data)
    assert (narrower.thresholds() == narrower.with_thresholds(data.val).thresholds()).all()
    assert (narrower.thresholds() != 0.5).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("vlg-cbm", {"scheme": "joint"}),
        ("vlg-cbm", {"scheme": "independent"}),
        ("located-cbm", {}),
        ("lf-cbm", {"epochs": 60}),
        ("labo", {"fraction": 1, "epochs": 60}),
        ("lm4cv", {"nec": 6}),
    ],
)
def test_the_methods_with_sparse_heads_learn_the_labels(data, method, settings):
    result = cbm.evaluate(cbm.fit(data, method, **QUICK | settings), data.test)
    by_planted_rule = known(data.test, data.test.concept_labels @ OWN.T)
    ceiling = np.mean([roc_auc_score(y, score) for y, score in by_planted_rule])
    assert min(result.auroc, result.auroc_dense or 1) > ceiling - 0.05


def test_sweeps_and_comparisons_go_by_auroc(model, data, tmp_path):
    wanted = cbm.evaluate(model, data)
    (row,) = cbm.compare(data.test, {"ours": model}, tmp_path).summary
    assert row["auroc_2"] == wanted.auroc
    assert "anec_2" not in row
    assert f"{100 * wanted.auroc_by_nec[2]:.2f}" in (tmp_path / "comparison.md").read_text()
    settings = {"head.nec": [1, 2], "train.epochs": 15, "train.learning_rate": 0.01}
    swept = cbm.sweep(data, {"seed": [0]}, settings=settings | {"method": "supervised"})
    assert swept.measure == "auroc"
    assert swept.trials[0]["val_2"] == pytest.approx(wanted.val_auroc_by_nec[2], abs=1e-4)


def test_what_needs_one_class_says_so(model, data):
    with pytest.raises(cbm.CbmError, match=r"cdm needs one class an image.*'vlg-cbm'"):
        cbm.fit(data, "cdm")
    with pytest.raises(cbm.CbmError, match="The audit needs one class"):
        cbm.audit(model, data)
    one_class = cbm.ConceptData(labels=[0, 1], classes=LABELS, features=data.test.features[:2])
    with pytest.raises(cbm.CbmError, match="one class an image, and the model has several"):
        cbm.evaluate(model, one_class)


@pytest.mark.parametrize(
    "given",
    [
        {"labels": [["a", "b"], [], ["b"]]},
        {"labels": pd.Series([{"a", "b"}, set(), {"b"}])},
        {"labels": [[1, 1], [0, 0], [0, 1]], "classes": ["a", "b"]},
        {"labels": pd.DataFrame({"b": [True, False, True], "a": [1, 0, 0]}), "classes": ["a", "b"]},
    ],
)
def test_labels_may_be_a_matrix_or_lists_of_names(given):
    data = cbm.ConceptData(**given)
    assert (data.classes, data.labels.tolist()) == (["a", "b"], [[1, 1], [0, 0], [0, 1]])


def test_test_labels_are_matched_by_name(model, data):
    labels = pd.DataFrame(data.test.labels, columns=LABELS)[["blight", "rust"]]
    found = cbm.evaluate(model, cbm.ConceptData(labels=labels, features=data.test.features)).labels
    rust, _, blight = cbm.evaluate(model, data.test).labels
    assert (found[0], found[1].auroc, found[2]) == (rust, None, blight)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.eye(3), "one-hot.*argmax.*multilabel=True"),
        ([[1, 2], [0, 1]], r"labels\[0, 1\] is 2"),
        ([[1, -1], [1, 1]], "−1 and no 0"),
        ([[1, 0], [1]], "differ in length"),
    ],
)
def test_odd_labels_are_refused(labels, message):
    with pytest.raises(cbm.CbmError, match=message):
        cbm.ConceptData(labels=labels)


def test_a_diff_goes_label_by_label_when_one_was_added(model, data, tmp_path):
    train = data.train
    fewer = cbm.ConceptData(
        labels=train.labels[:, :2],
        classes=LABELS[:2],
        features=train.features,
        concept_labels=train.concept_labels,
        concepts=CONCEPTS,
    )
    old, new = cbm.fit(fewer, "supervised", **QUICK), cbm.ban(model, "sign 0", data=data)
    y, was, now = data.test.labels[:, :2], old.predict(data.test), new.predict(data.test)[:, :2]
    found = cbm.diff(old, new, data)
    worse = np.flatnonzero(((was == y) & (now == 1 - y)).any(axis=1))
    assert [row["image"] for row in found.worse_images] == [f"row {at}" for at in worse]
    assert found.accuracy["new"] == (now == y).sum() / np.isfinite(y).sum()
    assert (found.worse_classes[0]["class"], found.added["classes"]) == ("rust", ["blight"])
    assert cbm.plot_grid({"old": old, "new": new}, tmp_path / "grid.svg", data=data).exists()
