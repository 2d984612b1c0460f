"""When images or concepts change, the models see only what is new, and nothing is lost."""

import os
import shutil
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import needs_torch, paint_images

from cbm_jax import CbmWarning
from cbm_jax.data.places import Boxes
from cbm_jax.data.splits import holdout_by_name
from cbm_jax.io.concepts import ConceptSet
from cbm_jax.io.listing import Images
from cbm_jax.io.store.images import store_images
from cbm_jax.io.store.sources import open_images
from cbm_jax.io.store.store import Store
from cbm_jax.precompute.specs import BackboneSpec
from cbm_jax.precompute.stages import Precompute

LISTS = {"blue": ["sky", "sea"], "green": ["leaf"], "red": ["rose", "brick"]}


@pytest.fixture
def root(tmp_path):
    paint_images(tmp_path / "images/test", 1, seed=1)
    return paint_images(tmp_path / "images/train", 3).parent


def store_of(root, names=None):
    return store_images(open_images(str(root), names), root.parent / "store")


def test_each_set_of_rows_is_kept_and_can_be_found(root, capsys):
    first = store_of(root)
    entry = first.plan("features", {}).write({}, {"features": np.arange(12)})
    os.utime(root / "train/red/000.png", (1, 1))
    assert store_of(root).folder == first.folder

    (root / "train/red/000.png").rename(root.parent / "aside.png")
    second = store_of(root)
    assert "gone: 'train/red/000.png'" in capsys.readouterr().err
    assert (len(second), second.entries("features")) == (11, [])
    assert Store(first.path).digest == second.digest != first.digest
    assert Store.find(first.path, first.digest).entries("features") == [entry]
    assert Store.find(first.path, "other") is None

    (root.parent / "aside.png").rename(root / "train/red/000.png")
    assert store_of(root).entries("features") == Store(first.path).entries("features") == [entry]
    assert store_of(root, ["c", "b", "a"]).classes == ["c", "b", "a"]


def test_a_table_in_another_order_never_shifts_the_rows(root):
    lines = [f"{file},{file.parent.name}" for file in sorted(root.glob("train/*/*.png"))]
    for order in (lines, lines[::-1]):
        (table := root.parent / "images.csv").write_text("\n".join(["path,label", *order]))
        assert store_of(table).rows["id"].to_pylist() == open_images(str(table)).ids


def test_a_picture_that_is_replaced_under_the_same_date_is_noticed(root):
    for file in root.rglob("*.png"):
        os.utime(file, (1, 1))
    before = store_of(root).rows.to_pydict()
    (root / "train/red/000.png").replace(root / "train/blue/000.png")
    assert store_of(root).rows["digest"][0].as_py() == before["digest"][6]


def test_numbered_folders_go_by_value(root):
    for old, new in (("blue", "10"), ("green", "09"), ("red", "1")):
        (root / "train" / old).rename(root / "train" / new)
    assert open_images(str(root / "train")).classes == ["1", "09", "10"]


def test_a_split_column_under_an_unknown_name_is_pointed_out(root):
    lines = [f"{file},{file.parent.name},True" for file in sorted(root.glob("train/*/*.png"))]
    (table := root.parent / "images.csv").write_text("\n".join(["path,label,is_valid", *lines]))
    with pytest.warns(CbmWarning, match="If 'is_valid' gives the split"):
        open_images(str(table))


def test_a_new_picture_hardly_moves_the_held_out_fifth():
    names, labels = [f"{i}.jpg" for i in range(300)], np.arange(300) % 3
    held = [holdout_by_name(labels[:n], names[:n], 0.2) for n in range(30, 301)]
    assert max((a != b[:-1]).sum() for a, b in pairwise(held)) == 1
    assert np.bincount(labels[held[-1]]).tolist() == [20] * 3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    import tiny_models

    folder = tmp_path_factory.mktemp("models")
    backbone = BackboneSpec(tiny_models.vision(folder / "backbone"))
    return SimpleNamespace(backbone=backbone, detector=tiny_models.owl(folder / "owl"))


@pytest.fixture
def opened(monkeypatch):
    """The ids of the pictures that have been decoded."""
    ids, real = [], Images.open
    monkeypatch.setattr(Images, "open", lambda own, row: ids.append(own.ids[row]) or real(own, row))
    return ids


@pytest.fixture
def fill(root, models, opened):
    def stages(store="store", lists=LISTS):
        """All that is stored, and the pictures that each stage had to open."""
        images = open_images(str(root))
        run, seen = Precompute(images, store_images(images, root.parent / store)), []

        def note(entry):
            seen.append(sorted(set(opened)))
            opened.clear()
            return entry

        features = note(run.embed(models.backbone))
        concepts = ConceptSet([name for own in lists.values() for name in own], lists)
        detections = note(run.annotate(models.detector, concepts))
        crops = note(run.embed_crops(models.backbone, detections, 2))
        boxes = [np.column_stack(Boxes.from_table(e.table("boxes"))) for e in (detections, crops)]
        return [features.array("features"), crops.array("features"), *boxes], seen

    return stages


def assert_same(found, fresh):
    for ours, theirs in zip(found, fresh, strict=True):
        assert len(theirs)
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@needs_torch
def test_only_new_pictures_go_through_the_models(root, fill):
    fill()
    others = paint_images(root.parent / "others", 1, seed=2)
    shutil.copy(others / "blue/000.png", root / "train/blue/new.png")
    shutil.copy(others / "red/000.png", root / "train/red/001.png")
    (root / "train/blue/000.png").unlink()
    (root / "train/red/002.png").rename(root / "train/red/renamed.png")
    (root / "train/green/000.png").rename(root / "train/red/moved.png")
    found, (embedded, annotated, _) = fill()
    assert embedded == ["train/blue/new.png", "train/red/001.png"]
    assert annotated == [*embedded, "train/red/moved.png"]  # which is asked about other concepts
    assert_same(found, fill("fresh")[0])


@needs_torch
def test_a_new_concept_annotates_just_its_class(fill):
    fill()
    lists = LISTS | {"green": ["moss", "leaf"]}
    found, (embedded, annotated, cropped) = fill(lists=lists)
    assert (embedded, annotated) == ([], [f"train/green/00{i}.png" for i in range(3)])
    assert set(cropped) <= set(annotated)
    assert_same(found, fill("fresh", lists)[0])


@needs_torch
def test_unfinished_work_is_kept_too_unless_the_weights_differ(root, models, opened, monkeypatch):
    from cbm_jax.precompute import pretrained

    def embed(shard=(0, 1)):
        opened.clear()
        images = open_images(str(root))
        Precompute(images, store_of(root), shard=shard).embed(models.backbone)
        return len(opened)

    paint_images(root / "train", 30)
    assert embed(shard=(0, 2)) == 64
    (root / "train/red/029.png").unlink()
    assert embed() == 92 - 64
    (root / "train/red/028.png").unlink()
    backbone = pretrained.load_backbone(models.backbone)
    backbone.origin["weights"] = "those of a newer revision"
    monkeypatch.setattr(pretrained, "load_backbone", lambda *_: backbone)
    assert embed() == 91


@needs_torch
def test_a_run_still_evaluates_after_its_images_have_changed(cbm, root, models):
    out, store = root.parent / "run", root.parent / "store"
    embed = ["--images", root, "--store", store, "--backbone", models.backbone.name]
    cbm("run", *embed, "--method", "probe", "--out", out, "--set", "baselines=false")
    before = (out / "metrics.json").read_text()
    paint_images(root / "test", 2, seed=3)
    cbm("embed", *embed)
    (out / "metrics.json").unlink()
    cbm("evaluate", out, "--no-baselines")
    assert Store(store).sizes["test"] == 6
    assert (out / "metrics.json").read_text() == before
