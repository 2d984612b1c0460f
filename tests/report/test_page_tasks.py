"""The page of a model that places its concepts, groups them, or gives an image several labels."""

import math
from itertools import combinations

import numpy as np
import pytest
from browsing import (
    DECIDE,
    BlankPhotos,
    facts,
    laid_out,
    number,
    open_image,
    press,
    resize,
    texts,
    with_one_head,
    wording,
)
from planted_objects import plant_objects
from sklearn.metrics import f1_score, roc_auc_score

import cbm_jax as cbm
from cbm_jax.report.page import content

pytestmark = pytest.mark.slow

GROUPS = {"colour": ["pink", "red", "blue", "none"], "size": ["big", "small"]}
CONCEPTS = [f"{name}: {value}" for name, values in GROUPS.items() for value in values] + ["hole"]
LABELS = ["rust", "mould", "blight"]
QUICK = {"epochs": 15, "learning_rate": 0.01}


def cells(rows, seed, several=False):
    """Attributes decide the class, or else each of three labels, of which a tenth are unknown."""
    rng = np.random.default_rng(seed)
    colour, size, hole = (rng.integers(count, size=rows) for count in (4, 2, 2))
    C = np.column_stack([np.eye(4)[colour], np.eye(2)[size], hole])
    X = C @ np.random.default_rng(0).normal(size=(7, 12)) + 1.5 * rng.normal(size=(rows, 12))
    task = {"labels": colour + (colour == 3) * size}
    if several:
        Y = np.column_stack([colour < 2, size & hole, colour == 2])
        task = {"labels": np.where(rng.random(Y.shape) < 0.1, np.nan, Y), "classes": LABELS}
    return cbm.ConceptData(
        **task, features=X, concept_labels=C, concepts=CONCEPTS, concept_groups=GROUPS
    )


def assert_same_terms(rows, why):
    shown = {name: number(value) for name, value in rows if name != "remainder"}
    terms = {wording(reason): reason.contribution for reason in why.reasons}
    assert shown == pytest.approx(terms | {"bias": why.bias, "logit": why.logit}, abs=0.0051)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    folder, test = tmp_path_factory.mktemp("grouped"), cells(80, 2)
    model = cbm.fit(cells(400, 1), "supervised", nec=[2, 3], **QUICK)
    curves = cbm.correct(model, test)
    cbm.write_report(model, test, folder, corrections=curves)
    return folder, model, test, curves


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"colour: red": True, "hole": False},
        {"colour: pink": False, "colour: blue": False},
        {"size: big": False, "colour: none": False},
    ],
)
def test_a_group_is_one_reason_and_is_set_as_in_python(grouped, opened, values):
    folder, model, test, _ = grouped
    page = opened(folder)
    for at in range(4):
        shown = page.evaluate(DECIDE, [at, "3", values])
        (why,) = model.explain(open_image(page, test), values=values, top=9)
        assert shown["label"] == str(why.label)
        assert_same_terms(shown["rows"], why)


def test_setting_a_value_unsets_its_rivals(grouped, opened):
    folder, model, test, _ = grouped
    page = opened(folder, "decisions/0?off=1,2")
    image = open_image(page, test)
    for value in ("red", "blue"):
        page.get_by_label("Set colour").select_option(label=value)
        assert page.text_content("#prediction") == str(
            *model.predict(image, values={"colour": value})
        )
        assert texts(page, "button.tag") == [f"colour: {value}: on ×", "Reset all"]
    truth = GROUPS["colour"][image.concept_labels[0, :4].argmax()]
    assert f"truly {truth}" in texts(page, ".reason .tag")
    page.get_by_label("Set colour").select_option(label="Undo")
    assert page.url.endswith("#decisions/0")

    page = opened(folder, "decisions/0?off=4&find=small")
    page.locator(".switches").get_by_role("button", name="Off").click()
    assert texts(page, "button.tag") == ["size: small: off ×", "Reset all"]
    page = opened(folder, "decisions/0?on=0,1")
    assert "an impossible value of “colour”" in page.inner_text("#notice")


def test_the_sides_that_follow_from_a_choice_in_a_group_look_pressed(grouped, opened):
    page = opened(grouped[0], "decisions/0?on=1&find=colour")

    def pressed():
        rows = page.locator(".switches li:has([aria-pressed=true])").all()
        return {
            r.locator("a").inner_text(): r.locator("[aria-pressed=true]").inner_text() for r in rows
        }

    assert pressed() == dict.fromkeys(CONCEPTS[:4], "Off") | {"colour: red": "On"}
    assert texts(page, ".switches .tag").count("off, as a rival is on") == 3
    page.get_by_role("group", name="colour: blue").get_by_role("button", name="Off").click()
    assert pressed() == {}
    page = opened(grouped[0], "decisions/0?off=4&find=size")
    assert pressed() == {"size: big": "Off", "size: small": "On"}


def test_the_true_evidence_and_the_corrections_follow_the_switch(grouped, labelled, opened):
    for folder, model, test, *_ in (labelled, grouped):
        page, seen = opened(folder), set()
        for nec in reversed(model.heads):
            press(page, str(nec))
            alone = cbm.evaluate(with_one_head(model, nec), test)
            shown = facts(page, ":is(.faithfulness, .measures)")
            assert shown["Evidence that is true"] == f"{alone.faithfulness.true_evidence:.1%}"
            assert shown["Reasons by absence"] == f"{alone.not_reasons:.2%}"
            seen.add(shown["Evidence that is true"])
        assert len(seen) == 2
    assert laid_out(page).locator("svg[aria-label*='overwritten']").count() == 0
    assert "This was measured only at NEC 3." in texts(page, "#charts p")


def test_the_overview_has_the_faithfulness_the_attributes_and_the_corrections(grouped, opened):
    folder, model, test, curves = grouped
    page, believed, truth = opened(folder), model.concept_probabilities(test), test.concept_labels
    auc = roc_auc_score(truth, believed)
    assert number(facts(page, ".faithfulness")["Concept AUC"]) == pytest.approx(auc, abs=0.00051)
    assert f"{auc:.0%} of the time" in page.inner_text(".opening:visible")
    f1 = f1_score(truth[:, :4].argmax(1), believed[:, :4].argmax(1), average="macro")
    assert texts(page, "tr:has(th:text-is('colour')) td")[-1] == f"{f1:.2%}"
    dots = page.locator("svg[aria-label*='overwritten'] .series-1 title")
    drawn = [number(text.split()[-3]) for text in dots.all_text_contents()]
    assert drawn == pytest.approx(100 * np.array(curves["accuracy"]["uncertain"]), abs=0.051)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    data = cbm.Splits(train=cells(400, 1, several=True), test=cells(80, 2, several=True))
    model = cbm.fit(data, "supervised", nec=[1, 2], **QUICK)
    cbm.write_report(model, data, folder)
    return folder, model, data.test


def first_to_explain(model, image):
    """The first missed label, or else the first false alarm, or else the clearest."""
    (truth,), (predicted,), (why,) = image.labels, model.predict(image), model.explain(image)
    missed, false_alarms = (truth == 1) & ~predicted, (truth == 0) & predicted
    return [*np.flatnonzero(missed), *np.flatnonzero(false_alarms), LABELS.index(why.label)][0]


def test_each_label_is_decided_by_its_threshold_and_explained(labelled, opened):
    folder, model, test = labelled
    page, values, seen = opened(folder), {"hole": True}, set()
    for at in range(10):
        shown = page.evaluate(DECIDE, [at, "2", values])
        image = open_image(page, test)
        (why,) = model.explain(image, values=values, top=9)
        assert shown["label"] == (", ".join(why.labels) or "no label")
        assert_same_terms(shown["rows"], why.each[first_to_explain(model, image)])
        truth, predicted = image.labels[0], model.predict(image, values=values)[0]
        is_right = ((truth == predicted) | np.isnan(truth)).all()
        assert (texts(page, "header .tag")[0] == "Right") == is_right
        seen.add((len(why.labels), is_right))
    assert len(seen) > 2

    page.locator(".ranking").get_by_role("button", name="blight").click()
    blight = why.each[2]
    assert texts(page, ".explanation h3 > :first-child") == [
        f"Why {'' if blight.present else 'not '}blight"
    ]
    assert number(texts(page, "#reasons .value")[-1]) == pytest.approx(blight.logit, abs=0.0051)


def test_a_labels_mistakes_and_figures_leave_out_unknown_labels(labelled, opened):
    folder, model, test = labelled
    known = ~np.isnan(test.labels)
    truth, predicted = test.labels[known[:, 0], 0], model.predict(test)[known[:, 0], 0]
    page = opened(folder, "decisions?class=0&outcome=wrong")
    assert page.locator(".gallery a").count() == (truth != predicted).sum() > 0
    assert texts(page, ".explanation h3 > :first-child")[0].endswith("rust")
    page = opened(folder, "classes/0")
    assert texts(page, "h2 small") == [f"F1 {f1_score(truth, predicted):.1%}"]
    columns = zip(test.labels.T, model.logits(test).T, known.T, strict=True)
    auroc = np.mean([roc_auc_score(y[at], logits[at]) for y, logits, at in columns])
    assert page.inner_text(".headlines:visible dd") == f"{auroc:.3f}"


def test_each_labels_figures_follow_the_switch(labelled, opened):
    folder, model, test = labelled
    page, known, seen = opened(folder), ~np.isnan(test.labels[:, 1]), set()
    for nec in model.heads:
        press(page, str(nec))
        truth, logits = test.labels[known, 1], model.logits(test, nec)[known, 1]
        positives, auroc, _, threshold, *_, f1 = texts(page, "tr:visible:has(:text-is('mould')) td")
        assert (int(positives), auroc) == (truth.sum(), f"{roc_auc_score(truth, logits):.3f}")
        assert threshold == f"{model.thresholds(nec)[1]:.3f}"
        assert f1 == f"{f1_score(truth, model.predict(test, nec)[known, 1]):.2%}"
        seen.add(auroc)
    assert len(seen) == 2


@pytest.mark.parametrize("weights_fit", [True, False])
def test_a_wrong_decision_opens_on_its_mistake_and_names_it(
    labelled, opened, tmp_path, monkeypatch, weights_fit
):
    folder, model, test = labelled
    if not weights_fit:
        monkeypatch.setattr(content, "MODEL_NUMBERS", 0)
        cbm.write_report(model, test, folder := tmp_path)
    page, seen = opened(folder, "decisions?outcome=wrong"), set()
    for _ in range(12):
        image = open_image(page, test)
        (whole,) = model.explain(image)
        why = whole.each[first_to_explain(model, image)]
        mistake = "false alarm" if why.present else "missed"
        assert page.text_content("#prediction") == (", ".join(whole.labels) or "no label")
        title = f"Why {'' if why.present else 'not '}{why.label}"
        assert texts(page, ".explanation h3 > *") == [title, mistake]
        assert f"{mistake}{' for' * why.present} {why.label}" in texts(page, "header .tag")[0]
        assert number(texts(page, "#reasons .value")[-1]) == pytest.approx(why.logit, abs=0.0051)
        seen.add(mistake)
        page.keyboard.press("ArrowRight")
    assert len(seen) == 2


@pytest.fixture(scope="module")
def located(tmp_path_factory):
    """In four of its test scenes, one object fills every cell, and so has no place."""
    folder, scenes = tmp_path_factory.mktemp("located"), plant_objects(360)
    options = {"epochs": 25, "learning_rate": 5e-3, "ridge": 1.0}
    train = scenes.data(slice(320), concept_places=scenes.rough_boxes())
    model = cbm.fit(train, "located-cbm", nec=5, **options)
    for row in range(320, 360, 10):
        cells = scenes.tokens[row].reshape(-1, scenes.tokens.shape[-1])
        scenes.tokens[row] = cells[np.linalg.norm(cells, axis=1).argmax()]
    test = scenes.data(slice(320, None)).with_(gallery=BlankPhotos())
    cbm.write_report(model, test, folder)
    return folder, model, test


def centre_in(picture, mark):
    """As fractions of the picture's width and height."""
    frame, box = picture.locator("img").bounding_box(), mark.bounding_box()
    axes = ("x", "width"), ("y", "height")
    return [(box[axis] + box[side] / 2 - frame[axis]) / frame[side] for axis, side in axes]


def test_a_reason_has_its_point_or_the_cause_of_none(located, opened):
    folder, model, test = located
    page, causes, moved = opened(folder, "decisions/0"), set(), 0
    resize(page, 360, 640)
    picture = page.locator(".outcome")
    for _ in range(20):
        (why,) = model.explain(open_image(page, test))
        listed = [reason for reason in why.reasons if abs(reason.contribution) >= 0.005]
        assert texts(page, ".reason a") == [reason.concept for reason in listed]
        unplaced = [f"No point: {reason.unplaced}." for reason in listed if reason.unplaced]
        assert texts(page, ".reason .no-point") == unplaced
        placed = {str(n): reason.point for n, reason in enumerate(listed, 1) if reason.point}
        assert texts(page, ".points text") == texts(page, ".reason .pin") == [*placed]

        discs, lines = picture.locator("circle").all(), picture.locator("line").all()
        for point, disc, line in zip(placed.values(), discs, lines, strict=True):
            ends = np.reshape(
                [float(line.get_attribute(a)) for a in ("x1", "y1", "x2", "y2")], (2, 2)
            )
            start, end = ends / (100, 100 * 60 / 90)
            assert start == pytest.approx(point, abs=0.0051)
            assert centre_in(picture, disc) == pytest.approx(end, abs=0.01)
            moved += (start != end).any()
        boxes = [disc.bounding_box() for disc in discs]
        for a, b in combinations(boxes, 2):  # no number covers another, or reads as one with it
            assert math.dist((a["x"], a["y"]), (b["x"], b["y"])) > 0.9 * a["width"] > 16
        causes |= {reason.unplaced for reason in listed}
        page.keyboard.press("ArrowRight")
    assert len(causes) == 3
    assert moved > 0


def test_a_concepts_top_images_have_their_points_or_the_cause_of_none(located, opened):
    folder, model, test = located
    found, scores, seen = model.locate(test), model.concept_scores(test), set()
    for k in range(0, len(model.concepts), 4):
        figures = opened(folder, f"concepts/{k}").locator(".strip figure").all()
        for at, figure in zip(np.argsort(-scores[:, k])[:5], figures, strict=True):
            seen.add(is_placed := found.placed[at, k])
            assert figure.locator(".no-point").count() == (not is_placed)
            if is_placed:
                centre = centre_in(figure, figure.locator(".point"))
                assert centre == pytest.approx(found.points[at, k], abs=0.012)
    assert len(seen) == 2
