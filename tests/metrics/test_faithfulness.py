import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cbm_jax.data.places import Boxes, Places, concept_parts
from cbm_jax.metrics.concepts import concept_aucs, pointing, true_evidence


def boxes(*entries):
    row, concept, corners = map(np.array, zip(*entries, strict=True))
    return Boxes(row, concept, np.ones(len(row)), corners.astype(float))


def test_auc_is_scikit_learns_with_ties_and_missing_labels():
    rng = np.random.default_rng(0)
    labels = rng.integers(-1, 2, (200, 4))
    labels[:, 3] = 0
    scores = (labels + rng.normal(size=labels.shape)).round()
    expected = [
        roc_auc_score(t[t >= 0], s[t >= 0]) for s, t in zip(scores.T[:3], labels.T, strict=False)
    ]
    np.testing.assert_allclose(concept_aucs(scores, labels), [*expected, np.nan])


def test_a_layer_that_knows_only_the_class_gets_one_half_within_classes():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=400)
    usual = np.where(np.eye(4), 0.85, 0.1)[y]
    labels = (rng.random(usual.shape) < usual).astype(int)
    assert concept_aucs(usual, labels).min() > 0.75
    np.testing.assert_allclose(concept_aucs(usual, labels, y), 0.5)

    scores = usual + rng.normal(size=usual.shape)
    pairs = (y[:, None] == y) & (labels[:, :1] > labels[:, 0])
    brute_force = (scores[:, :1] > scores[:, 0])[pairs].mean()
    assert concept_aucs(scores, labels, y)[0] == pytest.approx(brute_force)


def test_evidence_is_what_is_shown_as_present_and_speaks_for_the_class():
    shown = np.array([[True, True, False, True, True]])
    contributions = np.array([[3.0, 1.0, 5.0, -2.0, 7.0]])
    assert true_evidence(shown, contributions, np.array([[1, 0, 0, 1, -1]])).value == 0.75
    assert true_evidence(~shown, -contributions, np.ones((1, 5))).value is None


def test_a_point_must_be_in_a_box_or_near_any_one_true_point():
    points = np.full((2, 3, 2), 0.5)
    places = boxes(
        (0, 0, [0.9, 0.9, 0.9, 0.9]),
        (0, 0, [0.55, 0.55, 0.55, 0.55]),  # near
        (0, 1, [0.58, 0.58, 0.58, 0.58]),  # 0.113 away
        (0, 2, [0.5, 0.5, 0.5, 0.5]),  # not true of this image
        (1, 0, [0.1, 0.1, 0.6, 0.6]),  # inside
        (1, 1, [0.52, 0.1, 0.9, 0.9]),  # just outside
    )
    assert pointing(points, np.array([[1, 1, 0], [1, -1, 1]]), places) == (2, 4)


def test_a_concept_takes_its_own_places_or_else_those_of_its_part():
    names = ["left wing", "right wing", "beak", "Red wings"]
    places = Places(names, boxes(*((0, at, [at / 10] * 4) for at in range(4))))
    concepts = ["red wings", "black wings", "hooked bill", "long tail"]
    found = places.of_concepts(concepts, concept_parts(concepts))
    assert found.concept.tolist() == [0, 1, 1, 2]
    np.testing.assert_allclose(found.corners[:, 0], [0.3, 0, 0.1, 0.2])
