"""`located-cbm` finds planted objects, and a layer that has learnt only the class does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from planted_objects import CONCEPTS, GRID, plant_objects
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import cbm_jax as cbm
from cbm_jax.analyses.audit.hiding import hiding_test
from cbm_jax.data.places import Boxes

TRAIN, TEST = slice(320), slice(320, None)
QUICK = {"nec": 3, "epochs": 25, "learning_rate": 5e-3, "ridge": 1.0}


@pytest.fixture(scope="module")
def scenes():
    return plant_objects()


@pytest.fixture(scope="module")
def model(scenes):
    return cbm.fit(scenes.data(TRAIN, concept_places=scenes.rough_boxes()), "located-cbm", **QUICK)


@pytest.fixture(scope="module")
def class_only(scenes):
    return cbm.fit(scenes.data(TRAIN), "located-cbm", labels="lists", **QUICK)


def share_found(model, scenes):
    distance = np.linalg.norm(
        model.locate(scenes.tokens[TEST]).points - scenes.points[TEST], axis=-1
    )
    return (distance[scenes.present[TEST]] <= 0.1).mean()


def test_it_recovers_the_objects_places_and_colours(model, scenes):
    found = cbm.evaluate(model, scenes.data(TEST)).faithfulness
    box_centres = scenes.rough_boxes().reshape(480, 12, 2, 2).mean(axis=2)
    assert (np.linalg.norm(box_centres - scenes.points, axis=-1) <= 0.1).mean() < 0.5
    assert share_found(model, scenes) > 0.95
    assert found.pointing == pytest.approx(share_found(model, scenes))
    assert found.within_class_auc > 0.95
    assert hiding_test(model, scenes.data(TEST)).passed


def test_a_layer_that_has_learnt_only_the_class_fails_that_test(class_only, scenes):
    result = cbm.evaluate(class_only, scenes.data(TEST))
    assert result.accuracy > 0.95  # which shows nothing
    assert share_found(class_only, scenes) < 0.4
    assert result.faithfulness.within_class_auc < 0.7


def test_it_learns_true_labels_without_any_boxes_and_better_with_more_context(scenes, class_only):
    def within_class_auc(model):
        return cbm.evaluate(model, scenes.data(TEST)).faithfulness.within_class_auc

    unplaced = scenes.data(TRAIN, concept_places=None)
    model = cbm.fit(unplaced, "located-cbm", **QUICK)
    assert model.provenance.training["boxes"] == "none"
    assert within_class_auc(model) > within_class_auc(class_only) + 0.1
    wider = cbm.fit(unplaced, "located-cbm", context=3, **QUICK)
    assert within_class_auc(wider) > max(0.7, within_class_auc(model))


def test_the_faithfulness_figures_are_what_they_say(model, scenes):
    tokens, present = scenes.tokens[TEST], scenes.present[TEST] ^ (np.arange(160) % 7 == 0)[:, None]
    noisy = np.vstack([scenes.present[TRAIN], present])
    found = cbm.evaluate(model, scenes.data(TEST, concept_labels=noisy)).faithfulness
    scores = model.concept_scores(tokens)
    evidence = (scores * model.heads[3].weight[model.predict(tokens)]).clip(min=0) * (scores > 0)
    assert found.auc == pytest.approx(roc_auc_score(present, scores))
    assert found.true_evidence == pytest.approx(evidence[present].sum() / evidence.sum())
    assert (found.images, found.concepts) == (160, 12)


def test_concepts_of_a_part_share_a_map_and_given_parts_replace_the_guess(model, scenes):
    maps = model.locate(scenes.tokens[:3]).maps
    assert maps.shape == (3, 12, GRID, GRID)
    np.testing.assert_allclose(maps.sum(axis=(2, 3)), 1, rtol=1e-5)
    np.testing.assert_array_equal(maps[:, 0], maps[:, 3])
    assert model.parts.tolist() == [0] * 4 + [1] * 4 + [2] * 4

    arrays = {"labels": scenes.y, "tokens": scenes.tokens, "concept_labels": scenes.present}
    data = cbm.ConceptData(**arrays, concepts=CONCEPTS, concept_parts={"Red ball": "rings"})
    parts = cbm.fit(data[TRAIN], "located-cbm", **QUICK | {"epochs": 1, "nec": 1}).parts
    assert parts[0] == parts[8] != parts[1]


def test_a_reason_has_its_probability_and_its_place_or_says_why_not(model, scenes):
    tokens = scenes.tokens[TEST][:4].copy()
    tokens[3] = tokens[3].mean(axis=(0, 1))  # nothing is anywhere
    *scenes_shown, blank = model.explain(tokens)
    probabilities, found = model.concept_probabilities(tokens), model.locate(tokens)
    for row, explanation in enumerate(scenes_shown):
        for reason in explanation.reasons:
            at = CONCEPTS.index(reason.concept)
            assert reason.probability == pytest.approx(probabilities[row, at], abs=1e-5)
            assert reason.text.startswith("hint of") == (reason.probability < 0.5)
            assert reason.point == pytest.approx(found.points[row, at].tolist())
    assert not found.placed[3].any()
    assert all(reason.point is None and reason.unplaced for reason in blank.reasons)


def test_it_survives_saving_banning_and_jax(model, scenes, tmp_path):
    tokens = scenes.tokens[TEST]
    model.save(tmp_path)
    np.testing.assert_array_equal(cbm.load(tmp_path).locate(tokens).maps, model.locate(tokens).maps)
    logits = jax.jit(lambda m, x: m.logits(x))(model, jnp.asarray(tokens))
    np.testing.assert_allclose(logits, model.logits(tokens), atol=1e-4)
    np.testing.assert_allclose(model.module()(tokens), logits, atol=1e-4)
    np.testing.assert_allclose(
        expit(model.module().layer(tokens)), model.concept_probabilities(tokens), atol=1e-4
    )

    unlabelled = scenes.data(TRAIN).with_(annotations=None, truth=None)
    narrower = cbm.ban(model, CONCEPTS[:5], data=unlabelled)
    np.testing.assert_allclose(
        narrower.concept_scores(tokens), model.concept_scores(tokens)[:, 5:], atol=1e-5
    )


def test_it_can_be_made_blind_to_a_direction_of_its_tokens(model, scenes):
    tokens, direction = np.float32(scenes.tokens[TEST]), np.full((1, 24), 24**-0.5)
    blind, marked = model.blind_to(direction, np.zeros(24)), tokens.copy()
    marked[:, 0, 0] += 5 * direction
    np.testing.assert_allclose(blind.logits(marked), blind.logits(tokens), atol=1e-3)
    assert abs(model.logits(marked) - model.logits(tokens)).max() > 0.05


def test_an_absent_concept_scores_about_nothing(model, scenes):
    tokens, present = scenes.tokens[TEST], scenes.present[TEST]
    scores = abs(model.concept_scores(tokens))
    assert scores[~present].mean() < 0.1 * scores[present].mean()


def test_bad_input_is_named(model, scenes, planted_data):
    with pytest.raises(cbm.CbmError, match="images × any × any × 24"):
        model.locate(scenes.tokens[0])
    with pytest.raises(cbm.CbmError, match=r"tokens\[1, 0, 0, 0\] is nan"):
        model.predict(scenes.tokens[:2] * np.array([1, np.nan])[:, None, None, None])
    with pytest.raises(cbm.CbmError, match="needs tokens"):
        cbm.fit(planted_data.train, "located-cbm")
    with pytest.raises(cbm.CbmError, match="no boxes of these concepts from the detector"):
        cbm.fit(scenes.data(TRAIN), "located-cbm", boxes="detector")
    with pytest.raises(cbm.CbmError, match="as fractions of the image"):
        scenes.data(concept_places=224 * scenes.points)
    with pytest.raises(cbm.CbmError, match="has no map of where"):
        cbm.fit(planted_data.train, "random", nec=2).locate(planted_data.test.features)


def test_maps_do_not_learn_a_few_rough_boxes_by_heart(scenes, monkeypatch):
    noise = np.random.default_rng(0).normal(0, 0.2, (480, GRID, GRID, 456)).astype(np.float16)
    wide = scenes._replace(tokens=np.concatenate([scenes.tokens, noise], axis=-1))
    rows, concepts = scenes.present[:24].nonzero()
    boxes = Boxes(rows, concepts, np.ones(len(rows)), scenes.rough_boxes()[rows, concepts])
    train = wide.data(TRAIN, concept_places=None)
    monkeypatch.setattr(train.annotations, "boxes", lambda: boxes)
    train = train.with_(annotations=None, few_detections=train.annotations)

    def found():
        return share_found(cbm.fit(train, "located-cbm", nec=3, labels="truth"), wide)

    with_decay = found()
    monkeypatch.setattr("cbm_jax.methods.located._MAP_DECAY", 0)
    assert with_decay > found() + 0.05
