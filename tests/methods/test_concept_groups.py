"""Categorical concepts, on planted attributes that decide the class."""

import itertools

import jax
import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

import cbm_jax as cbm

GROUPS = {"colour": ["pink", "red", "blue", "nil"], "size": ["big", "small"], "edge": list("abc")}
CONCEPTS = [f"{name}: {v}" for name, values in GROUPS.items() for v in values] + ["hole"]
COLOUR, SIZE, EDGE = [0, 1, 2, 3], [4, 5], [6, 7, 8]


def planted(rows, seed, **options):
    """The class is the colour, but that cells of no colour go by their size."""
    rng = np.random.default_rng(seed)
    colour, size, edge, hole = (rng.integers(count, size=rows) for count in (4, 2, 3, 2))
    C = np.column_stack([np.eye(4)[colour], np.eye(2)[size], np.eye(3)[edge], hole])
    X = C @ np.random.default_rng(0).normal(size=(10, 16)) + 1.2 * rng.normal(size=(rows, 16))
    options = {"concept_labels": C, "concepts": CONCEPTS, "concept_groups": GROUPS} | options
    return cbm.ConceptData(labels=colour + (colour == 3) * size, features=X, **options)


@pytest.fixture(scope="module")
def test():
    return planted(300, 2)


@pytest.fixture(scope="module")
def model():
    return cbm.fit(planted(500, 1), "supervised", nec=(2, 4), epochs=15, learning_rate=0.01)


def test_a_groups_probabilities_add_up_and_find_the_planted_value(model, test):
    p = model.concept_probabilities(test)
    assert model.concept_groups["size"] == ["size: big", "size: small"]
    for group in (COLOUR, SIZE, EDGE):
        np.testing.assert_allclose(p[:, group].sum(axis=1), 1, atol=1e-5)
        assert (p[:, group].argmax(1) == test.concept_labels[:, group].argmax(1)).mean() > 0.85


def test_two_values_take_one_weight(model):
    for head in model.heads.values():
        assert head.weight[:, SIZE[0]].any()
        assert not head.weight[:, SIZE[1]].any()
        assert head.variant == ()


def test_each_attributes_figures_are_scikit_learns(model, test):
    p, C = model.concept_probabilities(test), test.concept_labels
    pairs = [(C[:, group].argmax(1), p[:, group].argmax(1)) for group in (COLOUR, SIZE, EDGE)]
    pairs.append((C[:, 9], p[:, 9] > 0.5))
    found = cbm.evaluate(model, test).to_json()["attributes"]
    assert [row["name"] for row in found["each"]] == [*GROUPS, "hole"]
    f1 = [f1_score(*pair, average="macro") for pair in pairs]
    assert [row["macro_f1"] for row in found["each"]] == pytest.approx(f1)
    assert found["macro_f1"] == pytest.approx(np.mean(f1))
    assert found["accuracy"] == pytest.approx(np.mean([accuracy_score(*pair) for pair in pairs]))


def test_a_group_is_one_reason_with_all_its_contributions(model, test):
    p, scores = model.concept_probabilities(test[:20]), model.concept_scores(test[:20])
    for row, why in enumerate(model.explain(test[:20], 4, top=9)):
        (colour,) = [reason for reason in why.reasons if reason.concept.startswith("colour")]
        best, weight = p[row, COLOUR].argmax(), model.heads[4].weight[why.label]
        assert colour.text == f"{CONCEPTS[best]} ({p[row, best]:.0%})"
        assert colour.contribution == pytest.approx(scores[row, COLOUR] @ weight[COLOUR], abs=1e-4)
        total = sum(reason.contribution for reason in why.reasons) + why.remainder + why.bias
        assert total == pytest.approx(why.logit, abs=1e-4)


@pytest.mark.parametrize(
    "values",
    [
        {"colour: red": True},
        {"Colour": "Red"},
        {"colour: pink": False, "colour: blue": False, "colour: nil": False},
    ],
)
def test_setting_a_value_unsets_its_rivals(model, test, values):
    on, off = model.intervention_values
    scores = model.concept_scores(test, values=values)
    own = model.concept_scores(test)[:, COLOUR]
    expected = np.where(np.arange(4) == 1, np.maximum(own, on[:4]), np.minimum(own, off[:4]))
    np.testing.assert_allclose(scores[:, COLOUR], expected, atol=1e-6)
    assert (scores[:, 4:] == model.concept_scores(test)[:, 4:]).all()
    assert (model.predict(test, values=values) == 1).all()
    assert model.explain(test[:1], values=values)[0].reasons[0].text == "colour: red (100%)"


def test_a_value_that_is_ruled_out_leaves_its_probability_to_the_others(model, test):
    values, p = {"colour: pink": False}, model.concept_probabilities(test[:30])[:, 1:4]
    for left, why in zip(p, model.explain(test[:30], top=9, values=values), strict=True):
        for reason in (reason for reason in why.reasons if reason.group == "colour"):
            assert reason.value == GROUPS["colour"][1 + left.argmax()]
            assert reason.probability == pytest.approx(left.max() / left.sum(), abs=1e-4)
    assert (model.predict(test, values=values) != 0).all()
    traced = jax.jit(lambda model, x: model.logits(x, values=values))(model, test.features)
    np.testing.assert_allclose(traced, model.logits(test, values=values), atol=1e-3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"colour: red": True, "colour": "pink"}, "cannot both hold"),
        ({"size: big": False, "size: small": False}, "Every value of 'size' is off"),
        ({"colour": "green"}, "Set it to one of 'pink', 'red'"),
        ({"colour": True}, "is a group"),
    ],
)
def test_impossible_values_are_refused(model, test, values, message):
    with pytest.raises(cbm.CbmError, match=message):
        model.predict(test, values=values)


@pytest.mark.parametrize("to", [None, 3, 4])
def test_flips_are_the_fewest_changes_of_whole_groups(model, test, to):
    data, now = test[:12], model.predict(test[:12], 4)
    choices = [[(name, value) for value in values] for name, values in GROUPS.items()]
    choices.append([("hole", True), ("hole", False)])
    fewest = np.full(len(data), 9)
    for chosen in itertools.product(*([None, *each] for each in choices)):
        predicted = model.predict(data, 4, values=(values := dict(filter(None, chosen))))
        works = predicted != now if to is None else predicted == to
        fewest[works] = np.minimum(fewest[works], len(values))
    flips = model.flip(data, 4, to=to)
    assert list(map(len, flips)) == fewest.tolist()
    for row, flip in enumerate(flips):
        (after,) = model.predict(data[[row]], 4, values=flip)
        assert after != now[row] if to is None else after == to


def test_a_flip_leaves_a_group_that_was_set(model, test):
    assert model.flip(test[:3], to=0, values={"colour": "red"}) == [None] * 3


def test_corrections_count_whole_groups(model, test):
    curves, truth = cbm.correct(model, test, nec=2), test.concept_labels
    used = [model.heads[2].weight[:, own].any() for own in (COLOUR, SIZE, EDGE, [9])]
    assert (curves["counted"], curves["corrected"][-1]) == ("groups", sum(used))
    on, off = model.intervention_values
    right = model.heads[2].predict(np.where(truth == 1, on, off)) == test.labels
    assert curves["accuracy"]["random"][-1] == pytest.approx(right.mean())
    assert right.mean() > curves["accuracy"]["random"][0]


def test_attributes_of_which_several_hold_can_be_corrected_together():
    names = [name.replace(": ", "::") for name in CONCEPTS]
    data = planted(300, 2, concepts=names, concept_groups=None)
    model = cbm.fit(data, "supervised", nec=4, epochs=5, learning_rate=0.01)
    assert not model.concept_groups
    singly, together = cbm.correct(model, data), cbm.correct(model, data, by_group=True)
    used = model.heads[4].weight.any(axis=0)
    assert (singly["counted"], singly["corrected"][-1]) == ("concepts", used.sum())
    assert together["corrected"][-1] == sum(used[own].any() for own in (COLOUR, SIZE, EDGE, [9]))
    assert together["accuracy"]["random"][-1] == singly["accuracy"]["random"][-1]
    assert together["accuracy"]["influential"][1] > singly["accuracy"]["influential"][1]


def test_a_saved_model_keeps_its_groups(model, test, tmp_path):
    model.save(tmp_path / "model")
    loaded, values = cbm.load(tmp_path / "model"), {"colour": "red"}
    assert loaded.explain(test[:5], values=values) == model.explain(test[:5], values=values)


def test_a_ban_takes_a_whole_group(model, test):
    data = cbm.Splits(train=planted(500, 1))
    with pytest.raises(cbm.CbmError, match="Ban the whole group, 'size'"):
        cbm.ban(model, ["size: big"], data=data)
    narrower = cbm.ban(model, ["size"], data=data)
    assert list(narrower.concept_groups) == ["colour", "edge"]
    kept = np.delete(model.concept_probabilities(test), SIZE, axis=1)
    assert ((narrower.concept_probabilities(test) > 0.5) == (kept > 0.5)).mean() > 0.95


@pytest.mark.slow
def test_the_located_layer_has_the_softmax_too(test):
    tokens = np.tile(test.features[:, None, None], (1, 2, 2, 1))
    data = cbm.ConceptData(
        labels=test.labels,
        tokens=tokens,
        concept_labels=test.concept_labels,
        concepts=CONCEPTS,
        concept_groups=GROUPS,
    )
    model = cbm.fit(data, "located-cbm", nec=2, epochs=5, learning_rate=0.01)
    np.testing.assert_allclose(model.concept_probabilities(data)[:, COLOUR].sum(1), 1, atol=1e-5)
    assert cbm.evaluate(model, data).attributes.accuracy > 0.8


def test_labels_must_have_one_value_of_a_group(test):
    C = test.concept_labels
    C[7, COLOUR] = 0
    with pytest.warns(cbm.CbmWarning, match="from row 7, have no value of the group 'colour'"):
        planted(300, 2, concept_labels=C)
    C[7, :2] = 1
    with pytest.raises(cbm.CbmError, match="Row 7 of concept_labels has 'pink', 'red'"):
        planted(300, 2, concept_labels=C)
