"""Images from tables, CUB's folder and TFDS, and finding a store's pictures again."""

import io
import shutil
import struct
import sys
import unicodedata
import zlib

import numpy as np
import pytest
from helpers import COLOURS, paint_images
from PIL import Image

from cbm_jax import CbmError, CbmWarning
from cbm_jax.io.images import open_image
from cbm_jax.io.store.images import store_images
from cbm_jax.io.store.sources import images_of, open_images
from cbm_jax.io.store.store import Store
from cbm_jax.runs.reopening import SAMPLE_STORE


@pytest.fixture
def root(tmp_path):
    return paint_images(tmp_path / "images", 5)


def table(root, *lines):
    (root / "list.csv").write_text("\n".join(lines), encoding="utf-8")
    return str(root / "list.csv")


def named(images):
    return [images.classes[label] for label in images.labels]


def test_a_table_without_splits_is_split_as_its_folders_are(root):
    folders = open_images(str(root))
    lines = [f"{name}/{i:03d}.png,{name}" for name in COLOURS for i in range(5)]
    listed = open_images(table(root, "path,label", *lines))
    assert (listed.ids, listed.labels, listed.sizes) == (folders.ids, folders.labels, folders.sizes)


def test_a_table_as_people_write_it(root):
    (root / "red/000.png").rename(root / unicodedata.normalize("NFD", "é.png"))
    source = table(
        root,
        "My photos;;",
        "Split;File Name;Class",
        f"Validation;{root}/blue/001.png;007",
        "train; .\\blue\\000.png ;007",
        ";;",
        "TRAIN;é.png;NA",
        "val;red/001.png;na",
    )
    with pytest.warns(CbmWarning, match="na → NA"):
        images = open_images(source)
    assert images.sizes == {"train": 2, "val": 0, "test": 2}
    assert named(images) == ["007", "NA", "007", "NA"]
    assert images.open(2) == open_image(root / "blue/001.png")
    assert images_of(store_images(images, root / "store"))(1) == images.open(1)


def test_numbered_labels_take_their_names_in_numeric_order(root):
    lines = [f"{c}/00{i}.png,{n}" for c, n in zip(COLOURS, (10, 2, 1), strict=True) for i in (0, 1)]
    images = open_images(table(root, "path,label", *lines), ["one", "two", "ten"])
    assert named(images)[:3] == ["ten", "two", "one"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("red/009.png,red,test", "do not exist: 'red/009.png'"),
        ("red/000.png,red,test", "line 4 lists 'red/000.png', as line 3"),
        ("red/001.png,,test", "line 4 lacks a path or a label"),
        ("red/001.png,red,", "line 4 has the split ''"),
        ("red/001.png,redd,test", r"'redd'.*did you mean 'red'"),
    ],
)
def test_a_bad_table_is_refused(root, line, message):
    start = ("path,label,split", "blue/000.png,blue,train", "red/000.png,red,train")
    with pytest.raises(CbmError, match=message):
        open_images(table(root, *start, line))


def test_a_class_missing_from_a_split_is_reported(tmp_path):
    paint_images(tmp_path / "train", 2)
    shutil.rmtree(paint_images(tmp_path / "test", 1) / "red")
    (tmp_path / "test/blue").rename(tmp_path / "test/BLUE")
    with pytest.warns(CbmWarning, match="test split .* no images of 'red'"):
        assert named(open_images(str(tmp_path)))[-2:] == ["blue", "green"]


def test_cubs_own_layout(tmp_path):
    root = tmp_path / "CUB_200_2011"
    paint_images(root / "images", 2)
    paths = [f"{name}/00{i}.png" for name in ("red", "blue", "green") for i in (1, 0)]
    for name, values in {
        "classes": ["001.red", "002.blue", "003.green"],
        "images": paths,
        "image_class_labels": "112233",
        "train_test_split": "100110",
    }.items():
        (root / f"{name}.txt").write_text("".join(f"{i} {v}\n" for i, v in enumerate(values, 1)))
    images = open_images(str(tmp_path))
    assert images.classes == ["001.red", "002.blue", "003.green"]
    assert images.ids[:3] == [f"images/{paths[i]}" for i in (3, 4, 0)]
    assert named(images) == ["002.blue", "003.green", "001.red"] * 2
    (root / "train_test_split.txt").write_text("1 1\n")
    with pytest.raises(CbmError, match=r"image 2, 3, 4, 5, 6 of images\.txt lacks"):
        open_images(str(root))


@pytest.mark.parametrize(
    ("mode", "name"),
    [("1", "a.bmp"), ("L", "a.JPG"), ("LA", "a.png"), ("P", "a.gif"), ("CMYK", "a.jpeg")],
)
def test_every_mode_shows_the_same_picture(tmp_path, mode, name):
    halves = Image.fromarray(np.repeat(np.array([[0, 255]] * 16, np.uint8), 8, axis=1))
    halves.convert(mode).save(tmp_path / name)
    np.testing.assert_allclose(
        np.array(open_image(tmp_path / name), int), halves.convert("RGB"), atol=3
    )


def test_pictures_beyond_the_limits_are_refused_by_their_header(tmp_path):
    Image.new("L", (1, 1)).save(file := tmp_path / "a.png")
    content = file.read_bytes()
    for size, message in [((20_000, 20_000), "limit of 178956970"), ((1, 201), "200 times")]:
        header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
        file.write_bytes(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])
        with pytest.raises(CbmError, match=message):
            open_image(file)


def test_a_link_that_loops_is_refused(root):
    (root / "red/again").symlink_to(root / "red")
    with pytest.raises(CbmError, match="more than 20 folders deep"):
        open_images(str(root))


def test_a_store_finds_its_pictures_or_says_why_not(root, tmp_path, planted_store):
    images = open_images(str(root))
    picture = images_of(store_images(images, tmp_path / "store"))
    assert picture(3) == open_image(root / images.ids[3])
    shutil.copy(root / images.ids[4], root / images.ids[0])
    with pytest.raises(CbmError, match="has been edited"):
        picture(0)
    (root / images.ids[0]).write_bytes(b"damaged")  # which a stage would leave out, as unreadable
    with pytest.raises(CbmError, match="has been edited"):
        picture(0)
    Image.new("RGB", (8, 8)).save(root / images.ids[0])
    store_images(images, tmp_path / "store")
    root.rename(tmp_path / "moved")
    with pytest.raises(CbmError, match="no longer in"):
        images_of(Store(tmp_path / "store"))
    store_images(open_images(str(tmp_path / "moved")), tmp_path / "store")
    assert images_of(Store(tmp_path / "store"))(3) == open_image(tmp_path / "moved" / images.ids[3])
    with pytest.raises(CbmError, match="no pictures"):
        images_of(Store(planted_store))
    (thumbnails,) = Store(SAMPLE_STORE).entries("thumbnails")
    shown = np.asarray(images_of(Store(SAMPLE_STORE))(7))
    np.testing.assert_array_equal(shown[..., 1], thumbnails.array("thumbnails")[7])


@pytest.fixture(scope="module")
def builder():
    """A real builder of flat colours whose test split, like ImageNet's, has no labels."""
    tfds = pytest.importorskip("tensorflow_datasets")

    class Swatches(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "id": tfds.features.Text(),
                "image": tfds.features.Image(),
                "mask": tfds.features.Image(shape=(None, None, 1)),
                "box": tfds.features.BBoxFeature(),
                "label": tfds.features.ClassLabel(names=["red", "blue"]),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, dl_manager):
            sizes = {"train": 12, "validation": 4, "test": 3}
            return {split: self._generate_examples(split, size) for split, size in sizes.items()}

        def _generate_examples(self, split, size):
            for i in range(size):
                Image.new("RGB", (4, 4), (i, size, 0)).save(file := io.BytesIO(), "png")
                label = -1 if split == "test" else i % 2
                unused = {"mask": file.getvalue(), "box": tfds.features.BBox(0.0, 0.0, 1.0, 1.0)}
                yield (
                    i,
                    {"id": f"{split}_{i:05d}", "image": file.getvalue(), "label": label} | unused,
                )

    return Swatches


def test_a_tfds_data_set_is_prepared_and_read_in_its_own_order(builder, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    with pytest.warns(CbmWarning, match="3 images of tfds:swatches that have no label, in 'test'"):
        images = open_images("tfds:swatches")
    assert images.sizes == {"train": 12, "val": 0, "test": 4}
    assert named(images) == ["red", "blue"] * 8
    expected = [(i, size, 0) for size in (12, 4) for i in range(size)]
    assert [images.open(row).getpixel((0, 0)) for row in range(16)] == expected
    store_images(images, tmp_path / "store")
    assert images_of(Store(tmp_path / "store"))(13).getpixel((0, 0)) == expected[13]
    shutil.rmtree(tmp_path / "tfds")
    with pytest.raises(CbmError, match="no longer in"):
        images_of(Store(tmp_path / "store"))


def test_tfds_says_what_is_wrong(builder, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(CbmError, match="Did you mean: swatchez -> swatches"):
        open_images("tfds:swatchez")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setattr(builder, "_generate_examples", lambda *_: __import__("tensorflow"))
    with pytest.raises(CbmError, match=r"pip install tensorflow$"):
        open_images("tfds:swatches")
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(CbmError, match=r"pip install .*\[tfds\]"):
        open_images("tfds:swatches")
