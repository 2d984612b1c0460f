"""A report of oblong photos with long names and true labels, as it reaches whom it is mailed to."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
from browsing import number, resize, shown_inputs, texts, trained
from PIL import Image

from cbm_jax.io.images import file_digest
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.io.store.store import Store
from cbm_jax.report.page.names import class_titles, image_titles, without_folders
from cbm_jax.runs.reopening import Run

LONG = "a long pale streak that runs from behind the eye down the side of the neck, number"
CONCEPTS = [f"{LONG} {k}" for k in range(11)] + ["Unbroken" * 12]
CLASSES = [
    "045.Northern_Fulmar",
    "046.Gadwall",
    "047.American_Goldfinch",
    "048." + "Very_long_" * 9,
]
SIZES = [(120, 40), (40, 120), (90, 60)]


@pytest.fixture(scope="module")
def photo_run(planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    arrays, photos = import_arrays(folder / "arrays", planted, CONCEPTS, CLASSES), folder / "photos"
    photos.mkdir()
    files = [photos / f"{'specimen_' * 8}{row}.png" for row in range(len(arrays))]
    for row, file in enumerate(files):
        Image.new("RGB", SIZES[row % 3], (row % 256, row // 256, 0)).save(file)
    ids, digests = list(map(str, files)), list(map(file_digest, files))
    rows = pa.table({"id": ids, "label": arrays.labels, "digest": digests})
    store = Store.create(folder / "store", arrays.classes, arrays.sizes, rows, photos)
    for entry in arrays.entries("features", "labels"):
        shutil.copytree(entry.path, store.folder / entry.name)
    options = "--nec=3", "--set=train.epochs=10", "--set=train.learning_rate=0.02"
    return trained(store.path, folder / "run", *options)


@pytest.fixture
def mailed(photo_run, tmp_path):
    shutil.copy(photo_run / "report.html", tmp_path)
    return tmp_path


def test_it_names_no_folder_of_the_writer(photo_run):
    page = (photo_run / "report.html").read_text()
    assert "specimen_400.png" in page
    assert photo_run.parent.name not in page


@pytest.mark.parametrize("width", [360, 1280])
def test_names_are_readable_and_whole_and_photos_keep_their_shape(mailed, opened, width):
    overflowing = """() => [...document.querySelectorAll("main *")]
      .filter((e) => e.checkVisibility() && !e.closest(".scrolls, .picture, svg, select, .unseen"))
      .filter((e) => e.getBoundingClientRect().right > innerWidth
        || e.scrollWidth > e.clientWidth + 5)
      .map((e) => e.outerHTML.slice(0, 80))"""
    for address in (
        "overview",
        "concepts/11",
        "classes/3",
        "decisions?class=3&on=11&open=remainder",
    ):
        page = opened(mailed, address)
        resize(page, width, 700)
        assert page.evaluate(overflowing) == []
    assert texts(page, "option")[1:3] == ["Northern Fulmar", "Gadwall"]
    assert {*texts(page, ".reason a")} <= {*CONCEPTS}
    for _ in range(4):
        row = int(page.text_content("#image-name").removesuffix(".png").split("_")[-1])
        box, (x, y) = page.locator(".outcome img").bounding_box(), SIZES[row % 3]
        assert box["width"] / box["height"] == pytest.approx(x / y, rel=0.02)
        page.keyboard.press("ArrowRight")


def test_a_reason_has_its_probability_and_its_true_label(photo_run, mailed, planted, opened):
    run, page, truths = Run(photo_run), opened(mailed, "decisions/0?open=remainder"), set()
    for _ in range(5):
        name = page.text_content("#image-name")
        inputs = shown_inputs(run, str(photo_run.parent / "photos" / name))
        (probabilities,) = run.model.concept_probabilities(inputs)
        truth = planted["C_test"][int(name.removesuffix(".png").split("_")[-1]) - 400]
        for reason in page.locator(".reason").all():
            k = CONCEPTS.index(reason.locator("a").text_content())
            belief, fact = reason.locator(".tag").all_text_contents()
            assert number(belief.split()[0]) == pytest.approx(100 * probabilities[k], abs=1)
            assert fact == ("truly present" if truth[k] else "truly absent")
            truths.add(fact)
        page.keyboard.press("ArrowRight")
    assert len(truths) == 2


@pytest.mark.parametrize(
    ("classes", "titles"),
    [
        (["3-toed_sloth", "red_fox"], ["3-toed sloth", "red fox"]),
        (["134.crane", "517.crane"], ["134.crane", "517.crane"]),
        (["a_b", "a b"], ["a_b", "a b"]),
        (np.arange(2).tolist(), ["0", "1"]),
    ],
)
def test_tidied_class_names_lose_no_meaning(classes, titles):
    assert class_titles(classes) == titles


def test_folders_are_taken_off_paths_only():
    given = ["timm:/home/me/my vit", r"C:\Users\me\vit", "transformers:facebook/dinov2-small"]
    assert list(map(without_folders, given)) == ["timm:my vit", "vit", given[2]]
    assert image_titles(["/home/me/a/1.png", "/home/me/b/1.png"]) == ["a/1.png", "b/1.png"]
    assert image_titles(["/home/1.png", "/mnt/2.png", "c/3.png"]) == ["1.png", "2.png", "c/3.png"]
