"""The concept embedding model, against its equations and planted concepts."""

import numpy as np
import pytest
from scipy.special import expit

import cbm_jax as cbm


@pytest.fixture(scope="module")
def model(planted_data):
    return cbm.fit(planted_data, "cem", epochs=30, learning_rate=0.02, embedding_size=4)


def by_the_equations(model, X, set_to=np.nan):
    arrays = model.saved()[1]["network"]

    def affine(name, x):
        return x @ arrays[name]["weight"].T + arrays[name]["bias"]

    pairs = affine("embedder", X * arrays["scale"]).reshape(len(X), 12, 8)
    pairs = np.where(pairs > 0, pairs, 0.01 * pairs)
    p = np.where(np.isnan(set_to), expit(affine("scorer", pairs)[..., 0]), set_to)[..., None]
    return affine("classifier", (p * pairs[..., :4] + (1 - p) * pairs[..., 4:]).reshape(len(X), -1))


def test_its_logits_and_interventions_follow_the_equations(model, planted):
    X = planted["X_test"]
    np.testing.assert_allclose(model.logits(X), by_the_equations(model, X), atol=1e-4)
    np.testing.assert_allclose(
        model.logits(X, values={"part 0": True, "part 1": False}),
        by_the_equations(model, X, np.array([1, 0, *[np.nan] * 10])),
        atol=1e-4,
    )


def test_the_residual_is_what_is_left_with_every_concept_off(model, planted):
    (why,) = model.explain(planted["X_test"][:1], top=3)
    all_off = by_the_equations(model, planted["X_test"][:1], 0)[0, model.classes.index(why.label)]
    assert why.residual + why.bias == pytest.approx(all_off, abs=1e-4)
    terms = sum(reason.contribution for reason in why.reasons) + sum(why.other_terms().values())
    assert terms == pytest.approx(why.logit, abs=1e-4)


def test_it_learns_the_concepts_and_opens_again(model, planted_data, tmp_path):
    result = cbm.evaluate(model, planted_data.test)
    assert result.accuracy > 0.85
    assert result.faithfulness.auc > 0.98
    assert 0 < result.residual_share < 1
    model.save(tmp_path)
    test = planted_data.test
    np.testing.assert_array_equal(cbm.load(tmp_path).predict_proba(test), model.predict_proba(test))


def test_random_interventions_in_training_make_corrections_count():
    """The features hardly show the concept that is the class, so only a correction can tell it."""
    rng = np.random.default_rng(0)
    C = rng.random((900, 2)) < 0.5
    data = cbm.ConceptData(
        labels=1 * C[:, 0], features=0.2 * C + rng.normal(size=C.shape), concept_labels=C
    )
    options = {"epochs": 30, "learning_rate": 0.02, "intervention_probability": 0.5}
    curves = cbm.correct(cbm.fit(data[:600], "cem", **options), data[600:])["overwriting"]
    assert curves["random"][0] < 0.65
    assert curves["random"][-1] > 0.97


def test_the_commands_train_report_compare_and_export_it(cbm, planted_store, tmp_path):
    options = ("--store", planted_store, "--set", "train.epochs=3", "--method", "cem")
    assert "residual" in cbm("run", *options, "--out", tmp_path / "run").out
    cbm("export", tmp_path / "run", "--out", tmp_path / "export")
    rows = ("--methods", "cem,random", "--seeds", 0, "--nec", 3)
    table = cbm("compare", *options[:4], "--set", "method=cem", *rows, "--out", tmp_path / "c").out
    assert "without a NEC" in table


def test_it_learns_several_labels_an_image(planted, tmp_path):
    X, C = planted["X_train"], planted["C_train"]
    data = cbm.ConceptData(labels=C[:, :2] | C[:, 2:4], features=X, concept_labels=C)
    model = cbm.fit(data[:300], "cem", epochs=30, learning_rate=0.02, embedding_size=4)
    assert cbm.evaluate(model, data[300:]).auroc > 0.97
    assert "its AUROC is" in cbm.write_report(model, data[300:], tmp_path / "r.html").read_text()
