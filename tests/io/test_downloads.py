"""Data sets as they are downloaded: odd folders, tables of any shape, and unusual pictures."""

import itertools
import json
import shutil
import sys

import numpy as np
import pytest
from helpers import ROOT, write_workbook
from PIL import Image

from cbm_jax import CbmError, CbmWarning
from cbm_jax.data.splits import stratified_fold, stratified_holdout
from cbm_jax.io.columns import TableSettings
from cbm_jax.io.images import open_image
from cbm_jax.io.store.images import store_images
from cbm_jax.io.store.sources import images_of, open_images
from cbm_jax.io.store.store import Store

PLANTS = ("fern", "moss")


class Folder:
    """Writes distinct photos and lines of text under `path`."""

    def __init__(self, path):
        self.path, self.rng = path, np.random.default_rng(0)

    def place(self, name):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name

    def photos(self, *names):
        for name in names:
            Image.fromarray(self.rng.integers(0, 255, (8, 8, 3), np.uint8)).save(self.place(name))

    def classes(self, *folders):
        self.photos(*(f"{f}/{name}/{i}.jpg" for f in folders for name in PLANTS for i in range(5)))

    def text(self, name, *lines):
        self.place(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return str(self.path / name)

    def open(self, **columns):
        return open_images(str(self.path), settings=TableSettings(**columns))


@pytest.fixture
def data(tmp_path):
    return Folder(tmp_path / "data")


def named(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/train", "test/test"),
        ("archive/plants/Training Set", "archive/plants/TestSet"),
        ("train2017/images", "val2017/images"),
        ("train", "test_set"),
    ],
)
def test_splits_are_found_under_prefixes_and_extra_levels(data, train, test):
    data.classes(train, test)
    images = data.open()
    assert images.sizes == {"train": 10, "val": 0, "test": 10}
    assert images.ids[::10] == [f"{train}/fern/0.jpg", f"{test}/fern/0.jpg"]
    assert named(images) == [name.split("/")[-2] for name in images.ids]


def test_a_split_of_one_class_keeps_that_class(data):
    data.classes("train")
    data.photos("test/fern/wet/0.jpg", "unlabelled/0.jpg")
    with pytest.warns(CbmWarning) as caught:
        assert named(data.open())[10:] == ["fern"]
    assert "'unlabelled'" in str(caught[0].message)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train", "test"], "look like splits"),
        (["train_images", "test_images"], "look like splits"),
        (["seg_train/fern", "seg_train/moss", "seg_pred"], "'seg_train', which look like splits"),
        (["fern/train", "fern/test", "moss/train", "moss/odd"], "'moss/odd/0.jpg'.* are in none"),
    ],
)
def test_splits_are_never_taken_for_something_else(data, folders, message):
    data.photos(*(f"{folder}/{i}.jpg" for folder in folders for i in range(3)))
    with pytest.raises(CbmError, match=message):
        data.open()


def test_classes_that_look_like_splits_are_taken_once_they_are_named(data):
    data.photos(*(f"{folder}/{i}.jpg" for folder in ("train", "test_tube") for i in range(3)))
    assert open_images(str(data.path), ["test tube", "train"]).classes == ["test tube", "train"]


def test_splits_may_be_inside_the_classes(data):
    data.photos(*(f"{name}/{split}/0.jpg" for name in PLANTS for split in ("Test", "train")))
    images = data.open()
    assert images.ids == [f"{name}/{s}/0.jpg" for s in ("train", "Test") for name in PLANTS]
    assert (named(images), images.sizes["test"]) == (list(PLANTS) * 2, 2)


@pytest.mark.parametrize("mask", ["{}_mask.png", "{}_Segmentation_1.png", "masks/{}.png"])
def test_masks_are_left_out_and_named(data, mask):
    photos = [f"{name}/{stem}.jpg" for name in ("mask", "no_mask") for stem in ("a", "b", "c_mask")]
    data.photos(
        *photos, *(f"{n}/{mask.format(stem)}" for n in ("mask", "no_mask") for stem in "ab")
    )
    with pytest.warns(CbmWarning, match=f"masks of other images: 'mask/{mask.format('a')}'"):
        assert sorted(data.open().ids) == photos


def test_table_settings_choose_the_table_over_class_folders_or_are_refused(data):
    data.classes(".")
    with pytest.raises(CbmError, match=r"'table\.label' cannot apply"):
        data.open(label="y")
    rows = [f"{name}/{i}.jpg,{'wet' if i % 2 else 'dry'}" for name in PLANTS for i in range(5)]
    data.text("metadata.csv", "img_filename,y", *rows)
    images = data.open(image="img_filename", label="y")
    assert sorted(map(",".join, zip(images.ids, named(images), strict=True))) == rows


@pytest.mark.parametrize("form", ["csv", "jsonl", "one table"])
def test_hugging_faces_metadata(data, form):
    rows = [(f"{i}.jpg", PLANTS[i % 2]) for i in range(6)]
    for split in ("train", "test"):
        data.photos(*(f"{split}/{name}" for name, _ in rows))
        if form == "csv":
            data.text(f"{split}/metadata.csv", "file_name,label", *map(",".join, rows))
        elif form == "jsonl":
            lines = [json.dumps({"file_name": name, "label": label}) for name, label in rows]
            data.text(f"{split}/metadata.jsonl", *lines)
    if form == "one table":
        lines = [f"{split}/{name},{label}" for split in ("test", "train") for name, label in rows]
        data.text("metadata.csv", "file_name,label", *lines)
    images = data.open()
    assert images.ids == [f"{split}/{name}" for split in ("train", "test") for name, _ in rows]
    assert (named(images), images.sizes["test"]) == (list(PLANTS) * 6, 6)
    assert images.open(7) == open_image(data.path / "test/1.jpg")


def test_a_table_for_each_split_with_ids_that_each_split_repeats(data):
    files = []
    for split in ("val", "train", "test"):
        data.photos(f"{split}_images/1.png", f"{split}_images/2.jpg")
        rows = [["id", "label"], [1, "fern"], [2, "moss"]]
        files.append(str(write_workbook(data.place(f"v1_{split}.xlsx"), rows)))
    for images in (data.open(), open_images(files)):
        assert images.sizes == {"train": 2, "val": 2, "test": 2}
        assert images.ids[1:3] == ["train_images/2.jpg", "val_images/1.png"]
    with pytest.raises(CbmError, match="is in more than one of"):
        open_images([files[0], files[0]])
    with pytest.raises(CbmError, match="name says which split"):
        open_images([files[1], str(shutil.copy(files[0], data.path / "holdout.xlsx"))])
    data.photos("train_images/1.jpg")
    with pytest.raises(CbmError, match="line 2: '1' could be any of"):
        data.open()


@pytest.fixture
def specimens(data):
    """Ten specimens of two photos each."""
    data.photos(*(f"images/S_{i:03}.jpg" for i in range(20)))
    lines = [f"P{i // 2},S_{i:03},{PLANTS[i // 2 % 2]}" for i in range(20)]
    return data.text("table.csv", "specimen_id,image_id,kind", *lines)


def test_a_specimens_photos_stay_in_one_split(data, specimens, tmp_path):
    with pytest.raises(CbmError, match=r"table\.label"):
        open_images(specimens)
    columns = TableSettings(folder=data.path / "images", label="kind", group="Specimen ID")
    store = store_images(open_images(specimens, settings=columns), tmp_path / "store")
    numbers = np.array([int(name[2:5]) for name in store.rows["id"].to_pylist()])
    assert store.sizes == {"train": 16, "val": 0, "test": 4}
    assert not set(numbers[:16] // 2) & set(numbers[16:] // 2)
    assert store.labels.tolist() == (numbers // 2 % 2).tolist()
    assert Store(store.path).groups.tolist() == (numbers // 2).tolist()


def test_nothing_is_held_out_at_random_beside_a_column_of_patients_or_splits(data, specimens):
    with pytest.raises(CbmError, match=r"table\.group=specimen_id.*table\.group=False"):
        data.open(label="kind")
    assert data.open(label="kind", group=False).groups is None
    rows = [f"S_{i:03},{PLANTS[i % 2]},{i % 2 + 7},{('train', 'test')[i // 10]}" for i in range(20)]
    data.text("table.csv", "id,label,class_id,fold", *rows)
    with pytest.raises(CbmError, match=r"table\.split=fold"):
        data.open()
    assert data.open(split="fold").sizes["test"] == 10


@pytest.mark.parametrize(
    ("splits", "values", "sizes"),
    [("000000112222", [], [6, 2, 4]), ("111111110000", ["1", "0"], [8, 0, 4])],
)
def test_numbered_splits(data, specimens, splits, values, sizes):
    rows = [f"S_{i:03},{i % 2},{split}" for i, split in enumerate(splits)]
    data.text("table.csv", "id,label,split", *rows)
    images = data.open(split_values=values)
    assert (list(images.sizes.values()), images.ids) == (sizes, sorted(images.ids))


@pytest.mark.parametrize("splits", ["111111110000", "000011112222"])
def test_numbers_that_may_mean_other_splits_need_the_setting(data, specimens, splits):
    data.text(
        "table.csv", "id,label,split", *(f"S_{i:03},{i % 2},{s}" for i, s in enumerate(splits))
    )
    with pytest.raises(CbmError, match=r"table\.split_values"):
        data.open()


@pytest.mark.parametrize("start", ["/srv/upload/", "C:\\upload\\", "https://example.org/u/", "v1/"])
def test_paths_of_another_machine_are_found_by_their_ends(data, specimens, start):
    data.text(
        "table.csv", "image,label", *(f"{start}images/S_{i:03}.jpg,{i % 2}" for i in range(6))
    )
    assert sorted(data.open().ids) == [f"images/S_{i:03}.jpg" for i in range(6)]


def test_a_missing_file_is_not_replaced_by_one_of_its_name(data, specimens):
    data.photos("x.jpg")
    data.text("table.csv", "image,label", "images/S_000.jpg,a", "images/x.jpg,b")
    with pytest.raises(CbmError, match=r"do not exist: 'images/x\.jpg'"):
        data.open()


def test_one_hot_columns_are_classes(data, specimens):
    rows = [f"S_{i:03}," + ",".join(str(float(j == i % 3)) for j in range(3)) for i in range(12)]
    data.text("table.csv", "image,MEL,BCC,NV", *rows)
    with pytest.raises(CbmError, match=r"table\.labels"):
        data.open()
    images = data.open(labels="MEL,BCC,NV")
    assert (images.classes, images.targets) == (["MEL", "BCC", "NV"], None)
    assert images.labels == [int(name[-7:-4]) % 3 for name in images.ids]


def test_a_formulas_error_is_no_class(data, specimens):
    rows = [["id", "label"], ["S_000", "fern"], ["S_001", "#N/A"]]
    for file in (
        write_workbook(data.place("a.xlsx"), rows),
        data.text("a.csv", *map(",".join, rows)),
    ):
        with pytest.raises(CbmError, match="line 3 has the value '#N/A' in the column 'label'"):
            open_images(str(file))


def test_a_workbook_with_a_sheet_for_each_split_is_refused(data):
    sheet = [["id", "label"], ["a", "fern"]]
    with pytest.raises(CbmError, match="have the same columns"):
        open_images(str(write_workbook(data.place("a.xlsx"), sheet, sheet)))


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_lists_in_cells_are_several_labels(data, specimens, write):
    labels = [["Rust"], ["Mould"], ["Rust", "Mould"], []]
    data.text("table.csv", "id;label", *(f"S_{i:03};{write(labels[i % 4])}" for i in range(20)))
    images = data.open()
    expected = np.array([[0, 1], [1, 0], [1, 1], [0, 0]])[[int(i[-7:-4]) % 4 for i in images.ids]]
    assert (images.classes, images.targets.tolist()) == (["Mould", "Rust"], expected.tolist())


def test_groups_that_straddle_the_given_splits_are_refused(data, specimens):
    lines = ("S_000,fern,train,a", "S_001,moss,train,b", "S_002,fern,test,a")
    table = data.text("table.csv", "id,label,split,patient", *lines)
    with pytest.raises(CbmError, match="images of 'a' in more than one split"):
        open_images(table, settings=TableSettings(group="patient"))
    with pytest.warns(CbmWarning, match="one 'patient' in several splits"):
        open_images(data.text("table.csv", "id,label,split,patient", *lines, "S_003,moss,test,c"))
    with pytest.raises(CbmError, match=r"no column 'ward', which table\.group names"):
        open_images(table, settings=TableSettings(group="ward"))


def test_folds_and_holdouts_take_whole_groups():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 60, 400)
    labels = np.where(rng.random(400) < 0.9, groups % 3, 0)
    folds = np.array([stratified_fold(labels, fold, 4, 0, groups) for fold in range(4)])
    assert (folds.sum(axis=0) == 1).all()
    for held in (*folds, stratified_holdout(labels, 0.25, 0, groups)):
        assert not set(groups[held]) & set(groups[~held])
        assert 0.15 < held.mean() < 0.35
        assert set(labels[held]) == {0, 1, 2}


@pytest.mark.parametrize("separator", ["|", ";", " ", "#"])
def test_joined_labels_are_several_when_asked_and_else_refused(data, specimens, separator):
    cells = ("Rust", "Mould", f"Rust{separator}Mould", "Healthy")
    table = data.text("t.csv", "id,label", *(f"S_{i:03},{cells[i % 4]}" for i in range(20)))
    with pytest.raises(CbmError, match=f"table.separator=.?'[{separator}]'"):
        open_images(table)
    assert len(open_images(table, settings=TableSettings(separator=False)).classes) == 4
    images = open_images(table, settings=TableSettings(separator=separator))
    expected = np.array([[0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 0, 0]])
    assert images.classes == ["Healthy", "Mould", "Rust"]
    assert images.targets.tolist() == expected[[int(i[-7:-4]) % 4 for i in images.ids]].tolist()


@pytest.mark.parametrize(
    ("settings", "third"),
    [({}, [-1, -1]), ({"uncertain": "present", "blank": "absent"}, [1, 0])],
)
def test_a_column_for_each_label(data, specimens, tmp_path, settings, third):
    lines = (
        "S_003,test,9,1,1",
        "S_000,train,9,1.0,0.0",
        "S_001,train,9,0,1",
        "S_002,train,9,-1.0,",
    )
    table = data.text("t.csv", "Path,split,Age,Edema,Lung Lesion", *lines)
    columns = TableSettings(labels=["edema", "lung_lesion"], **settings)
    store_images(open_images(table, settings=columns), tmp_path / "store")
    store = Store(tmp_path / "store")
    assert store.classes == ["Edema", "Lung Lesion"]
    assert store.targets.tolist() == [[1, 0], [0, 1], third, [1, 1]]
    with pytest.raises(CbmError, match="line 2 has the value '9' in the column 'Age'"):
        open_images(table, settings=TableSettings(labels=["Edema", "Age"]))


def test_copies_across_splits_and_classes_are_reported(data, tmp_path):
    data.classes("train", "test")
    shutil.copy(data.path / "train/fern/0.jpg", data.path / "test/fern/0.jpg")
    shutil.copy(data.path / "train/fern/1.jpg", data.path / "train/moss/1.jpg")
    with pytest.warns(CbmWarning) as caught:
        store_images(data.open(), tmp_path / "store")
    in_splits, in_classes = (str(warning.message) for warning in caught)
    assert "another split, which flatters the accuracy: 'train/fern/0.jpg = test/" in in_splits
    assert "another label: 'train/fern/1.jpg = train/moss/1.jpg'." in in_classes


@pytest.mark.parametrize("listed", ["in folders", "in a table", "with patients"])
def test_copies_stay_on_one_side_of_our_own_hold_out(data, tmp_path, listed):
    """Bitmaps have one size, and these differ only in a corner, so only their bytes tell."""
    rows = []
    for kind, photo, copy in itertools.product(range(2), range(10), range(3)):
        image = Image.new("L", (32, 32))
        image.putpixel((0, 0), 10 * kind + photo)
        image.save(data.place(name := f"{PLANTS[kind]}/{copy}-{photo}.bmp"))
        rows.append(f"{name},{PLANTS[kind]},{kind}-{copy}-{photo // 2}")
    if listed == "in folders":
        images = data.open()
    else:
        table = data.text("list.csv", "path,label,patient", *rows)
        group = listed == "with patients" and "patient"
        images = open_images(table, settings=TableSettings(group=group))
    store_images(images, tmp_path / "store")  # which would warn of a copy
    train, test = np.split([(data.path / name).read_bytes() for name in images.ids], [48])
    assert (images.sizes["test"], len(set(test)), set(train) & set(test)) == (12, 4, set())
    if images.groups:
        assert not set(images.groups[:48]) & set(images.groups[48:])


def test_heic_is_read_whatever_its_name(data):
    for name in ("fern/a.HEIC", "fern/b.jpg", "moss/a.heif"):
        shutil.copy(ROOT / "tests/io/crimson.heic", data.place(f"train/{name}"))
    shutil.copy(ROOT / "tests/io/crimson.heic", data.place("test/moss/b.heic"))
    shutil.copy(ROOT / "tests/io/crimson.heic", data.place("test/fern/b.heic"))
    images = data.open()
    pixels = [images.open(row).getpixel((5, 5)) for row in range(4)]
    np.testing.assert_allclose(pixels, [(200, 30, 90)] * 4, atol=4)


def test_a_missing_extra_gives_its_install_command(data, tmp_path, monkeypatch):
    data.photos(*(f"{name}/{i}.jpg" for name in PLANTS for i in range(200)))
    shutil.copy(ROOT / "tests/io/crimson.heic", data.place("fern/1.heic"))
    for package in ("pi_heif", "python_calamine"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CbmError, match=r'1\.heic needs pi_heif.*pip install "\.\[heif\]"'):
        store_images(data.open(), tmp_path / "store")
    with pytest.raises(CbmError, match=r"\[spreadsheets\]"):
        open_images(str(write_workbook(data.place("a.xlsx"), [])))


def test_twelve_bit_pictures_are_refused_until_their_depth_is_given(data, tmp_path):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for shift, name in enumerate(("fern/a.png", "fern/b.tif", "moss/a.png", "moss/b.png")):
        Image.fromarray(np.roll(ramp, shift)).save(data.place(name))
    with pytest.raises(CbmError, match="pixel_bits=12"):
        store_images(data.open(), tmp_path / "store")
    dark = store_images(open_images(str(data.path), bits=16), tmp_path / "store")
    assert np.asarray(images_of(dark)(0)).max() == 16
    store = store_images(open_images(str(data.path), bits=12), tmp_path / "store")
    assert store.digest != dark.digest
    assert all(len(np.unique(images_of(store)(row))) == 256 for row in range(4))
    assert store.plan("features", {}).write({}, {}).origin == {"bits": 12}
    with pytest.raises(CbmError, match="4,095, and 10 bits end at 1,023"):
        store_images(open_images(str(data.path), bits=10), tmp_path / "store")
