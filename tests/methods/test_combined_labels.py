import numpy as np
import pytest
from scipy.sparse import csr_array

from cbm_jax import CbmError
from cbm_jax.data.places import Boxes, concept_parts, guess_part
from cbm_jax.methods.combined_labels import BestBoxes, Opinions, combine, not_borne_out
from cbm_jax.metrics.concepts import concept_aucs

PARTS = np.repeat(np.arange(3), 4)


def planted(rows=600):
    """Both models respond far more to a part being in view than to its colour."""
    rng = np.random.default_rng(0)
    y = np.arange(rows) % 4
    colour = np.where(rng.random((rows, 3)) < 0.7, y[:, None], rng.integers(4, size=(rows, 3)))
    truth = (colour[:, PARTS] == np.arange(12) % 4).astype(int)
    in_view = 3 * rng.normal(size=(rows, 3))[:, PARTS]
    scores = truth + in_view + 0.5 * rng.normal(size=(2, rows, 12))
    return y, truth, Opinions(y[:, None] == np.arange(12) % 4, *scores)


def test_contrast_removes_what_rivals_share_and_the_list_adds_to_it():
    y, truth, opinions = planted()
    (blind,) = combine(opinions._replace(listed=None), PARTS)
    (both,) = combine(opinions, PARTS)
    assert concept_aucs(opinions.similarity, truth).mean() < 0.62
    assert 0.78 < concept_aucs(blind, truth).mean() < concept_aucs(both, truth).mean() - 0.05
    assert concept_aucs(both, truth, y).mean() > 0.75


def test_other_images_are_labelled_by_the_training_images_statistics():
    *_, opinions = planted()
    (alone,) = combine(opinions, PARTS)
    train, few = combine(opinions, PARTS, Opinions(*(own[:3] for own in opinions)))
    np.testing.assert_allclose(train, alone, atol=1e-6)
    np.testing.assert_allclose(few, alone[:3], atol=1e-6)


def test_a_detector_that_was_not_asked_has_no_say():
    *_, (listed, _, detection) = planted()
    (labels,) = combine(Opinions(listed, None, np.where(listed, detection, np.nan)), PARTS)
    assert np.ptp(labels[~listed]) < 1e-4 < labels[listed].std()


def test_the_best_box_of_each_concept_is_kept():
    corners = np.repeat([[0.125], [0.25], [0.5], [1]], 4, axis=1)
    boxes = Boxes(
        np.array([2, 2, 5, 7]), np.array([1, 1, 0, 0]), np.array([0.25, 1, 0.5, 1]), corners
    )
    best = BestBoxes.of(boxes, np.array([5, 3, 2]), 2)
    assert best.scores.tolist() == [[0.5, 0], [0, 0], [0, 1]]
    assert best.corners[..., 0].tolist() == [[0.5, 0], [0, 0], [0, 0.25]]


def test_parts_are_guessed_unless_they_are_given():
    guesses = {
        "Glossy black wings": "wing",
        "a wingspan of up to 3.5 feet": "wingspan",
        "has_bill_shape::dagger": "bill",
        "granule colour: pink": "granule",
        "stained glass": "glass",
        "shape": "shape",
        "翼": "翼",
    }
    assert {name: guess_part(name) for name in guesses} == guesses
    parts = concept_parts(["red wing", "beak", "wing bars"], {"Wing bars": "Wings"})
    assert (parts.names, parts.of_concept.tolist()) == (["wing", "beak"], [0, 1, 0])
    with pytest.raises(CbmError, match="Map each concept's name to its part"):
        concept_parts(["red wing"], {"wing": "red wing"})


def test_a_wrong_entry_of_a_list_is_doubted_and_a_concept_of_every_class_is_not():
    rng = np.random.default_rng(0)
    true = np.column_stack([np.eye(8, dtype=bool), np.ones(8, bool)])
    y = np.arange(400) % 8
    shown = true[y] + 0.5 * rng.normal(size=(400, 9))
    lists = true.copy()
    lists[0, 3] = lists[5, 1] = True
    seen, members = (shown - shown.mean(axis=0)) / shown.std(axis=0), csr_array(np.eye(8)[y])
    doubted = not_borne_out(lists, members, seen, looks=shown @ rng.normal(size=(9, 20)))
    assert not (doubted & true).any()
    assert doubted[lists & ~true].all()
    blind = rng.normal(size=(8, 9))[y]  # models that see something else
    assert not not_borne_out(lists, members, blind, looks=blind).any()
