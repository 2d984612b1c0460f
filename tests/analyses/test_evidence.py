"""Explanations say only what the model believes, and corrections as evidence do no harm."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import planted_arrays, splits_from

import cbm_jax as cbm
from cbm_jax.report.results import Results

NAMES = [f"part {k}" for k in range(12)]


@pytest.fixture(scope="module")
def noisy():
    """A quarter of the concept labels are wrong."""
    arrays, rng = planted_arrays(train=1200, test=1000), np.random.default_rng(1)
    for name in ("C_train", "C_test"):
        arrays[name] = arrays[name] ^ (rng.random(arrays[name].shape) < 0.25)
    return splits_from(arrays, NAMES)


@pytest.fixture(scope="module")
def model(noisy):
    return cbm.fit(noisy.train, "supervised", nec=2, epochs=20, learning_rate=5e-3)


def test_noisy_corrections_harm_by_overwriting_and_not_as_evidence(model, noisy):
    curves = cbm.correct(model, noisy)
    for order, overwritten in curves["overwriting"].items():
        assert overwritten[-1] < overwritten[0] - 0.15
        assert min(curves["accuracy"][order]) > overwritten[0] - 0.015


def test_evidence_is_trusted_where_people_see_what_the_model_cannot():
    arrays = planted_arrays(train=1200, test=1000)
    for name in ("X_train", "X_test"):
        arrays[name] += np.random.default_rng(len(name)).normal(size=arrays[name].shape)
    data = splits_from(arrays, NAMES)
    curves = cbm.correct(
        cbm.fit(data.train, "supervised", nec=3, epochs=20, learning_rate=5e-3), data
    )
    first, *_, last = curves["as_evidence"]["random"]
    assert curves["trust"] > 0.5
    assert last > first + 0.2


def test_evidence_is_bayes_rule_and_its_explanation_adds_up(model, noisy):
    evidence, X = replace(cbm.fit_evidence(model, noisy), trust=1.0), noisy.test.features[:20]
    labels, y = noisy.train.concept_labels, noisy.train.labels
    rates = np.array([labels[y == c].mean(axis=0) for c in range(4)])
    np.testing.assert_allclose(evidence.rates, rates, atol=0.04)

    values = {"part 0": True, "part 1": False}
    likelihood = evidence.rates[:, 0] * (1 - evidence.rates[:, 1])
    posterior = model.predict_proba(X) * likelihood ** model.calibration("2").scale
    posterior /= posterior.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        model.predict_proba(X, values=values, evidence=evidence), posterior, atol=1e-5
    )
    for why, expected in zip(
        model.explain(X, values=values, evidence=evidence), posterior, strict=True
    ):
        terms = [r.contribution for r in why.reasons] + [c.shift for c in why.corrections]
        assert why.label == expected.argmax()
        assert sum(terms) + why.remainder + why.bias == pytest.approx(why.logit, abs=1e-4)
    with pytest.raises(cbm.CbmError, match="As evidence, give True or False"):
        model.predict(X, values={"part 0": 1.5}, evidence=evidence)


def test_an_explanation_lists_what_was_set_and_says_when_that_has_no_weight(model, noisy):
    used, X = model.heads[2].weight.any(axis=0), noisy.test.features[:1]
    idle, active = NAMES[np.argmin(used)], NAMES[np.argmax(used)]
    (why,) = model.explain(X, values={idle: True, active: False})
    assert [(c.concept, c.value, c.has_weight) for c in why.corrections] == [
        (idle, True, False),
        (active, False, True),
    ]
    assert "changes nothing" in why.corrections[0].text
    assert "changes nothing" not in why.corrections[1].text


def test_no_reason_is_shown_against_its_probability(model, noisy):
    X = noisy.test.features
    probabilities, qualified = model.concept_probabilities(X), 0
    for own, why in zip(probabilities, model.explain(X), strict=True):
        for reason in why.reasons:
            is_likely = own[NAMES.index(reason.concept)] >= 0.5
            assert reason.text != (f"NOT {reason.concept}" if is_likely else reason.concept)
            qualified += reason.text.startswith("hint of")
    assert qualified


@pytest.mark.parametrize(
    ("accuracy", "words"), [(0.66, "no better"), (0.70, "not clearly better"), (0.8, None)]
)
def test_a_run_that_does_not_beat_its_random_baseline_says_so(accuracy, words):
    ours, random = ({"by_classifier": {"5": {"accuracy": each}}} for each in (accuracy, 0.68))
    metrics = {"method": "vlg-cbm", "images": {"test": 700}, "baselines": {"random": random}}
    assert Results(metrics | ours).against_random("5") == words
