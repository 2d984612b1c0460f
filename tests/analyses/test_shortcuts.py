"""Planted shortcuts and leaks: the audit names them, and a ban removes them."""

import numpy as np
import pytest
from helpers import planted_arrays

import cbm_jax as cbm
from cbm_jax.metrics.leakage import leaks

OPTIONS = {"nec": 3, "epochs": 20, "learning_rate": 0.02}


def test_ctl_and_icl_tell_planted_leaks_apart():
    rng = np.random.default_rng(0)
    y, labels = rng.integers(4, size=4000), rng.integers(2, size=(4000, 4))
    honest = labels + 0.1 * rng.normal(size=labels.shape)
    assert max(leaks(honest, labels, y, 0)) < 0.005
    own_class = np.eye(4)[y]
    ctl, _ = leaks(honest + 0.4 * own_class, labels, y, 0)
    assert ctl > 0.1
    ctl, icl = leaks(honest + 0.4 * np.roll(labels, 1, axis=1), labels, y, 0)
    assert (ctl < 0.005, icl > 0.1) == (True, True)


def test_the_true_concept_test_fails_a_layer_whose_names_are_mixed_up(planted_data):
    honest = cbm.fit(planted_data, "supervised", **OPTIONS)
    found = cbm.audit(honest, planted_data).leakage
    assert found.on_predicted_concepts > found.on_true_concepts - 0.03 > 0.85
    names = honest.names._replace(concepts=np.roll(honest.concepts, 1).tolist())
    found = cbm.audit(honest.with_arrays(honest.arrays, names=names), planted_data).leakage
    assert found.on_predicted_concepts < 0.2 < 0.85 < found.on_true_concepts


@pytest.fixture(scope="module")
def marked():
    """A ruler lies in 90% of class 0's images, and in 5% of the others'."""
    arrays, rng, splits = planted_arrays(train=3000, test=800), np.random.default_rng(1), {}
    for split in ("train", "test"):
        X, y, C = (arrays[f"{letter}_{split}"] for letter in "XyC")
        has_ruler = rng.random(len(y)) < np.where(y == 0, 0.9, 0.05)
        X = np.column_stack(
            [X + 0.5 * rng.normal(size=X.shape), 3 * has_ruler + 0.1 * rng.normal(size=len(y))]
        )
        splits[split] = cbm.ConceptData(
            labels=y,
            features=X,
            concept_labels=np.column_stack([C, has_ruler]),
            concepts=[*(f"part {k}" for k in range(12)), "ruler"],
        )
    return cbm.Splits(**splits), cbm.fit(splits["train"], "supervised", **OPTIONS | {"epochs": 5})


def recalls(model, test):
    """Of class 0, without the ruler and with it."""
    X = test.features[test.labels == 0]
    return [
        (model.predict(np.insert(X[:, :-1], 16, ruler, axis=1)) == 0).mean() for ruler in (0, 3)
    ]


def test_the_audit_names_the_concept_that_decides_a_class(marked):
    splits, model = marked
    audit = cbm.audit(model, splits)
    assert ("ruler", 0) in [(each.concept, each.label) for each in audit.sole_concepts]
    assert any("“ruler” for 0" in sentence for sentence in audit.verdict)


def test_after_a_ban_the_mark_decides_nothing(marked):
    splits, model = marked
    without, with_it = recalls(model, splits.test)
    assert with_it - without > 0.3
    narrower = cbm.ban(model, "ruler", data=splits)
    without, with_it = recalls(narrower, splits.test)
    assert abs(with_it - without) < 0.05
    assert without > 0.5
    ban = narrower.provenance.training["bans"]["ruler"]
    assert ban["projected_out"]
    assert ban["after"] < 0.6 < 0.75 < ban["before"]
