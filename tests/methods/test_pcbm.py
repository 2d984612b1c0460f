"""The post-hoc CBM, against scikit-learn's support vector machine and a planted residual."""

import numpy as np
import pytest
from sklearn.svm import SVC

import cbm_jax as cbm

OPTIONS = {"epochs": 60, "learning_rate": 0.01}


def test_its_concept_vectors_are_those_of_a_support_vector_machine(planted_data):
    train, test = planted_data.train, planted_data.test
    model = cbm.fit(train, "pcbm", val=train, nec=3, **OPTIONS)
    scores = model.concept_scores(test)
    for at in (0, 5, 11):
        machine = SVC(kernel="linear", C=0.1 * 100 / len(train), class_weight="balanced")
        machine.fit(train.features, train.concept_labels[:, at])
        assert np.corrcoef(machine.decision_function(test.features), scores[:, at])[0, 1] > 0.99
    assert cbm.evaluate(model, test).residual_share is None


def test_the_residual_learns_what_no_concept_says_and_is_a_term_of_its_own(tmp_path):
    rng = np.random.default_rng(0)
    facts = rng.random((900, 3)) < 0.5
    data = cbm.ConceptData(
        labels=2 * facts[:, 0] + facts[:, 2],
        features=facts + 0.1 * rng.normal(size=facts.shape) - 0.5,
        concept_labels=facts[:, :2],
    )
    model, test = cbm.fit(data[:600], "pcbm", nec=1, residual=True, **OPTIONS), data[600:]
    result = cbm.evaluate(model, test)
    assert cbm.evaluate(model.concept_model, test).accuracy < 0.8
    assert result.accuracy > 0.97
    assert (result.variant, result.residual_share > 0.3) == (["residual"], True)

    (why,) = model.explain(test[:1])
    without = model.concept_model.logits(test[:1])[0, why.label]
    assert why.residual == pytest.approx(why.logit - without, abs=1e-4)
    model.save(tmp_path)
    np.testing.assert_array_equal(cbm.load(tmp_path).logits(test), model.logits(test))
