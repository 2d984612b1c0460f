"""What every model says about how far a decision can be trusted."""

import numpy as np
import pytest
from helpers import planted_arrays
from scipy.special import expit, softmax

import cbm_jax as cbm
from cbm_jax.tasks import ONE_CLASS, SEVERAL_LABELS

OPTIONS = {"nec": 3, "epochs": 20, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def model(planted_data):
    return cbm.fit(planted_data, "supervised", **OPTIONS)


def test_calibration_finds_a_planted_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 5))
    y = (3 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert ONE_CLASS.calibrate(logits, y, [*range(5)]).scale == pytest.approx(3, rel=0.03)
    labels = (rng.random(logits.shape) < expit(2 * logits - np.arange(5) / 2)).astype(np.int8)
    _, scale, shift = SEVERAL_LABELS.calibrate(logits, labels, [*range(5)])
    np.testing.assert_allclose([scale, *shift], [2, *-np.arange(5) / 2], atol=0.07)


def test_probabilities_are_calibrated_and_no_decision_changes(planted_data):
    ridged = {"l1_ratio": 0.5}  # which shrinks the logits, so that there is something to correct
    model = cbm.fit(planted_data, "supervised", head=ridged, **OPTIONS)
    test = planted_data.test
    logits, probabilities = model.logits(test), model.predict_proba(test)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), logits.argmax(axis=1))
    is_right = logits.argmax(axis=1) == test.class_indices

    def error(confidence):
        bins = np.minimum(10 * confidence, 9).astype(int)
        return sum(abs((confidence - is_right)[bins == b].sum()) for b in range(10)) / len(bins)

    ours = cbm.evaluate(model, test).calibration_error
    assert ours == pytest.approx(error(probabilities.max(axis=1)), abs=1e-5)
    assert ours < 0.5 * error(softmax(logits, axis=1).max(axis=1))


def test_one_of_its_own_images_in_twenty_is_unfamiliar_and_all_others(model):
    own = planted_arrays(test=4000)["X_test"]
    assert 0.025 < model.unfamiliar(own).mean() < 0.08
    assert model.unfamiliar(-own).mean() > 0.99
    usual, odd = model.explain(np.stack([own.mean(axis=0), -own[0]]))
    assert (usual.unfamiliar, odd.unfamiliar) == (False, True)
    assert "unlike" in next(odd.notes())


@pytest.mark.parametrize("versus", ["runner-up", "bee"])
def test_the_terms_of_versus_add_up_to_the_gap_between_two_logits(model, planted_data, versus):
    test = planted_data.test[:8]
    for why, logits in zip(
        model.explain(test, top=2, versus=versus), model.logits(test), strict=True
    ):
        best, second = np.argsort(-logits)[:2]
        rival = 1 if versus == "bee" and best != 1 else second
        assert (why.label, why.versus) == (model.classes[best], model.classes[rival])
        total = sum(reason.contribution for reason in why.reasons) + why.remainder + why.bias
        assert total == pytest.approx(logits[best] - logits[rival], abs=1e-5)
        assert why.logit == pytest.approx(total, abs=1e-5)


def test_on_never_lowers_a_score_nor_off_raises_it(model, planted_data):
    test = planted_data.test
    own, on, off = (
        model.concept_scores(test, values=state if state is None else {"part 2": state})[:, 2]
        for state in (None, True, False)
    )
    assert ((off <= own) & (own <= on)).all()
    assert (on > own).any()
    assert on.min() > own[model.concept_probabilities(test)[:, 2] < 0.5].max()


def test_evaluation_names_the_twins_and_the_worst_group():
    """Classes b and c have the same concept. The labels of the ward "east" are all wrong."""
    rng = np.random.default_rng(0)
    y = np.arange(800) % 4
    C = np.eye(3)[[0, 1, 1, 2]][y]
    wards = np.where((np.arange(800) >= 780) & (y == 0), "east", "west")
    labels = np.where(wards == "east", "d", np.array([*"abcd"])[y])
    X = C + 0.2 * rng.normal(size=C.shape)
    train = cbm.ConceptData(labels=labels[:400], features=X[:400], concept_labels=C[:400])
    test = cbm.ConceptData(labels=labels[400:], features=X[400:], groups=wards[400:])
    model = cbm.fit(train, "supervised", **OPTIONS | {"nec": 1})
    result, predicted = cbm.evaluate(model, test), model.predict(test)
    counts = [[np.sum((test.labels == a) & (predicted == b)) for b in "abcd"] for a in "abcd"]
    np.testing.assert_array_equal(result.confusion, counts)
    assert [row.recall for row in result.labels] == list(np.diag(counts) / np.sum(counts, axis=1))
    ((classes, images),) = [(pair.classes, pair.images) for pair in result.confused_pairs]
    assert (classes, images) == (("b", "c"), counts[1][2] + counts[2][1])
    assert vars(result.worst_group) == {"group": "east", "images": 5, "accuracy": 0}
