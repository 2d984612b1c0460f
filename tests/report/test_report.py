"""The report, used in Chromium as a reader would and checked against Python."""

import base64
import io
import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from browsing import ODD, compare, number, resize, shown_inputs, texts, trained
from PIL import Image
from planted_scenes import TRAIN

from cbm_jax.data.places import Boxes
from cbm_jax.io.images import file_digest
from cbm_jax.io.store.sources import images_of
from cbm_jax.io.store.store import Store
from cbm_jax.report.page import content
from cbm_jax.runs.reopening import Run


def test_a_reader_changes_the_nec_and_corrects_a_mistake(demo, opened):
    run, page = Run(demo), opened(demo)
    metrics = json.loads((demo / "metrics.json").read_text())
    assert (
        page.locator(".headlines:visible dd").first.text_content() == f"{metrics['accuracy']:.1%}"
    )
    page.get_by_role("link", name="Decisions").click()
    page.get_by_role("group", name="NEC").get_by_role("button", name="2").click()
    page.get_by_label("True class").select_option(label="Coat")
    page.get_by_role("button", name="Wrong").click()
    test, coat = run.test, run.model.classes.index("Coat")
    predicted = run.model.predict(test, nec=2)
    assert (
        page.locator(".gallery a").count()
        == (predicted[test.class_indices == coat] != "Coat").sum()
        > 0
    )

    page.get_by_text("Wrong: it is Coat", exact=True).wait_for()
    inputs = shown_inputs(run, page.text_content("#image-name"))
    (before,) = run.model.explain(inputs, nec=2)
    assert page.text_content("#prediction") == before.label
    weights = run.model.heads[2].weight[coat]
    values = {before.reasons[0].concept: False, run.model.concepts[weights.argmax()]: True}
    for name, on in values.items():
        page.get_by_label("Find any concept").fill(name)
        switch = page.locator(".switches").get_by_role("group", name=name, exact=True)
        switch.get_by_role("button", name="On" if on else "Off").press("Enter")
        assert page.evaluate("document.activeElement.ariaPressed") == "true"
    after = run.model.predict(inputs, nec=2, values=values)[0]
    assert page.text_content("#prediction") == after != before.label
    assert eval(page.text_content("code"), {"model": run.model, "features": inputs})[0] == after

    page.get_by_role("button", name=before.label, exact=True).click()
    logits = run.model.logits(inputs, nec=2, values=values)[0]
    at = run.model.classes.index(before.label)
    assert number(texts(page, "#reasons .value")[-1]) == pytest.approx(logits[at], abs=0.0051)
    shares = list(map(number, texts(page, ".ranking .value")[:5]))
    assert shares == pytest.approx(
        100 * np.sort(run.model.predict_proba(inputs, nec=2, values=values)[0])[:-6:-1], abs=0.051
    )
    page.get_by_role("button", name="Reset all").click()
    assert page.text_content("#prediction") == before.label
    compare(opened(demo), run, {"2": 2, "5": 5}, switches=8)


@pytest.mark.parametrize(
    ("link", "pool", "mode"),
    [
        ("active", "max", "draws"),
        ("or", "mean", "draws"),
        ("owners", "max", "probabilities"),
        ("classes", "max", "threshold"),
    ],
)
def test_gates_switch_as_in_python(gated, tmp_path, opened, link, pool, mode):
    folder = shutil.copytree(gated, tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    record["model"]["network"] = {"link": link, "pool": pool}
    record["model"]["inference"]["mode"] = mode
    del record["checksum"]  # as for any edit by hand
    (folder / "run.json").write_text(json.dumps(record))
    levels = {"Patches": "low"} | ({"Whole image": "high"} if link == "active" else {})
    compare(opened(folder, rewrite=True), Run(folder), levels, switches=4)


def test_a_gated_concept_shows_its_most_similar_images(gated, scenes, opened):
    page = opened(gated, "concepts")
    page.get_by_label("Search concepts").fill("trait 7")
    page.locator(".list a").click()
    page.get_by_role("heading", name="trait 7").wait_for()
    patches = scenes.patches[TRAIN:]
    cosines = (patches @ scenes.texts[7] / np.linalg.norm(patches, axis=2)).max(axis=1)
    assert texts(page, ".strip .absent") == [
        f"kind {c}" for c in scenes.y[TRAIN:][np.argsort(-cosines)[:5]]
    ]


def test_concepts_and_classes_show_what_the_run_holds(demo, opened):
    run = Run(demo)
    model, test, weight = run.model, run.test, run.model.heads[5].weight
    k = int(abs(weight).sum(axis=0).argmax())
    page = opened(demo, "concepts")
    assert texts(page, "h2") == [model.concepts[k]]
    scores = model.concept_scores(test)[:, k]
    entry = run.sources.labels
    boxes = Boxes.from_table(entry.table("boxes"))
    boxes = boxes.take(boxes.concept == entry.recipe["concepts"].index(model.concepts[k]))
    confident = sorted(
        (boxes.score[boxes.row == row].max() for row in set(boxes.row)), reverse=True
    )
    expected = [*np.sort(scores)[:-6:-1], *confident[:5]]
    assert list(map(number, texts(page, "figcaption b"))) == pytest.approx(expected, abs=0.0051)
    box = page.locator(".strip").nth(1).locator("figure").first
    drawn, frame = (box.locator(own).bounding_box() for own in (".box", "img"))
    corner = [(drawn[axis] - frame[axis]) / frame["width"] for axis in "xy"]
    assert corner == pytest.approx(boxes.corners[boxes.score.argmax(), :2], abs=0.01)
    pixels = np.asarray(Image.open(decoded(page.locator(".strip img").first.get_attribute("src"))))
    np.testing.assert_array_equal(pixels, images_of(run.store)(test.rows[scores.argmax()]))
    auc = run.record["training"]["by_concept"]["val_auc"][k]
    assert number(texts(page, "dd")[0]) == pytest.approx(auc, abs=6e-4)
    assert {*texts(page, ".bars a")} == {model.classes[c] for c in np.flatnonzero(weight[:, k])}

    page.get_by_role("link", name="Classes", exact=True).click()
    page.get_by_label("Search classes").fill("pullover")
    page.locator("section:visible .list a").click()
    page.get_by_role("heading", name="Pullover").wait_for()
    own = model.classes.index("Pullover")
    used = np.argsort(-abs(weight[own]))[: np.count_nonzero(weight[own])]
    assert texts(page, "li:not(.mistaken) a") == [model.concepts[k] for k in used]
    guesses = Counter(model.predict(test[test.class_indices == own]))
    del guesses["Pullover"]
    counts = map(number, texts(page, ".mistaken .value"))
    assert dict(zip(texts(page, ".mistaken a"), counts, strict=True)) == guesses != {}


def decoded(url):
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))


def test_odd_names_stay_text_and_fit_a_phone(odd, tmp_path, opened):
    folder = shutil.copytree(odd, tmp_path / odd.name)
    rows = [
        {
            "concept": name,
            "class_variance": 0.75,
            "within_class_auc": None,
            "verdict": "class detector",
        }
        for name in ODD
    ]
    (folder / "audit.json").write_text(json.dumps({"verdict": ODD, "concepts": rows}))
    page = opened(folder, rewrite=True)
    resize(page, 360, 700)
    assert page.title().startswith("<b>$y$")
    assert texts(page, ".verdict p") == ODD
    assert "was made from arrays" in texts(page, ".note")[0]
    compare(page, Run(folder), {"2": 2}, images=2, switches=8)
    for section, names in (
        ("Overview", []),
        ("Decisions", []),
        ("Classes", ODD[:4]),
        ("Concepts", ODD),
    ):
        page.get_by_role("link", name=section, exact=True).click()
        page.locator(f"[data-view={section.lower()}] .card:visible").first.wait_for()
        assert sorted(texts(page, ".list a span")) == sorted(names)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert texts(page, ".tag") == ["Audit: it follows the class, and not what the image shows"]
    assert texts(page, "dd")[-2:] == ["0.750", "not measurable"]
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_a_page_over_its_budgets_says_what_it_leaves_out(demo, gated, opened, monkeypatch):
    demo, gated = (
        shutil.copytree(run, run.with_name(f"{run.name}-small")) for run in (demo, gated)
    )
    for name, most in {"MOST_IMAGES": 20, "MODEL_NUMBERS": 640, "PICTURE_BYTES": 40_000}.items():
        monkeypatch.setattr(content, name, most)
    page = opened(demo, "concepts", rewrite=True)
    assert "pictures of" in texts(page, ".note")[0]
    compare(page, Run(demo), {"5": 5}, images=2)
    assert "20 of the 300 test images" in texts(page, ".note")[0]
    assert page.locator("select:visible option").count() == 11
    assert 0 < page.locator(".gallery .wrong").count() < page.locator(".gallery a").count() == 20
    for folder, heads in ((demo, {"2": 2}), (gated, {"Patches": "low"})):
        compare(page := opened(folder, rewrite=True), Run(folder), heads, images=2, switches=0)
        assert "Intervene from Python" in texts(page, ".intervention .note")[0]


def test_a_probe_whose_pictures_have_gone(planted_store, tmp_path, opened):
    old, photos = Store(planted_store), tmp_path / "photos"
    photos.mkdir()
    for row in range(len(old)):
        Image.new("RGB", (12, 8), (row % 256, row // 256, 0)).save(photos / f"{row}.png")
    ids = [f"{row}.png" for row in range(len(old))]
    rows = {"id": ids, "label": old.labels, "digest": [file_digest(photos / name) for name in ids]}
    store = Store.create(tmp_path / "store", old.classes, old.sizes, pa.table(rows), photos)
    (features,) = old.entries("features")
    shutil.copytree(features.path, store.folder / features.name)
    run = trained(store.path, tmp_path / "run", "--method=probe", "--nec=2")

    (photos / ids[-1]).unlink()
    page = opened(run, "decisions", rewrite=True)
    assert page.locator(".gallery img").count() == old.sizes["test"] - 1
    assert f"One picture is missing: {ids[-1]} has been" in texts(page, ".note")[0]
    compare(opened(run), Run(run), {"Dense head": "dense"}, images=2)
    shutil.rmtree(photos)
    page = opened(run, "decisions", rewrite=True)
    assert "no longer where the run had found them" in texts(page, ".note")[0]
    assert str(tmp_path) not in (run / "report.html").read_text()
    assert page.locator(".gallery .absent").count() == old.sizes["test"]


def test_a_wrong_decision_is_set_against_the_true_class(demo, opened):
    run, page = Run(demo), opened(demo, "decisions?outcome=wrong")
    inputs = shown_inputs(run, page.text_content("#image-name"))
    truth = run.test.with_(rows=inputs.rows).labels[0]
    page.get_by_role("button", name=f"Why not {truth}?").click()
    (why,) = run.model.explain(inputs, versus=truth)
    assert page.text_content("[data-steady=why] > span") == f"Why {why.label} rather than {truth}"
    values = [number(text) for text in texts(page, "#reasons .value")]
    expected = [why.reasons[0].contribution, why.bias, why.logit]
    assert [values[0], *values[-2:]] == pytest.approx(expected, abs=0.0051)


def test_an_unfamiliar_picture_is_marked(demo, opened):
    run, page = Run(demo), opened(demo, "decisions")
    marked = page.locator(".gallery a[title$='(unfamiliar)']")
    assert marked.count() == run.model.unfamiliar(run.test).sum() > 0
    marked.first.click()
    assert "unlike those" in page.text_content("#unfamiliar")
