"""Other tools' arrays and annotations, through `cbm import` and `cbm anec`."""

import json
import zipfile
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from helpers import COLOURS, paint_images
from PIL import Image
from safetensors.numpy import save_file

from cbm_jax import CbmError, elastic_net_path
from cbm_jax.data import limits
from cbm_jax.data.places import Boxes
from cbm_jax.io.arrays import read_array, read_bundle
from cbm_jax.io.concepts import read_concepts
from cbm_jax.io.images import open_image
from cbm_jax.io.store.annotations import read_labels
from cbm_jax.io.store.store import Store

LISTS = {"blue": ["a Sky", "riḍā"], "green": ["long, thin leaf"], "red": ["rose", "red-brick"]}
DECODED = {"blue": ["sky", "rida"], "green": ["long thin leaf"], "red": ["rose", "red - brick"]}


@pytest.mark.parametrize("form", ["safetensors", "pt"])
def test_every_form_of_array_gives_the_same_store(cbm, tmp_path, planted, planted_store, form):
    file = tmp_path / f"all.{form}"
    if form == "pt":
        torch = pytest.importorskip("torch")
        torch.save({name: torch.tensor(array) for name, array in planted.items()}, file)
    else:
        save_file(planted, file)
    cbm("import", file, "--store", tmp_path / "store")
    ours, theirs = (Store(path) for path in (tmp_path / "store", planted_store))
    assert ours.rows == theirs.rows
    assert ours.entries("features")[0].name == theirs.entries("features")[0].name
    np.testing.assert_array_equal(read_array(f"{file}:C_test"), planted["C_test"])


def test_safetensors_keep_bfloat16(tmp_path):
    save_file({"x": np.array([1.5, -3], ml_dtypes.bfloat16)}, tmp_path / "x.safetensors")
    assert read_array(str(tmp_path / "x.safetensors")).tolist() == [1.5, -3]


def test_anec_reads_the_evaluators_folder(cbm, tmp_path, planted, planted_file):
    torch = pytest.importorskip("torch")
    (folder := tmp_path / "saved").mkdir()
    for split, source in {"train": "train", "val": "test", "test": "test"}.items():
        torch.save(torch.tensor(planted[f"X_{source}"]), folder / f"{split}_activations.pt")
        torch.save(torch.tensor(planted[f"y_{source}"]), folder / f"{split}_labels.pt")
    for data, out in ((folder, "a"), (planted_file, "b")):
        cbm("anec", data, "--out", tmp_path / out, "--nec", 2)
    ours, theirs = (json.loads((tmp_path / out / "metrics.json").read_text()) for out in "ab")
    assert ours["anec"] == ours["val_anec"] == theirs["anec"]
    (folder / "val_labels.pt").unlink()
    assert "go together" in cbm("anec", folder, "--out", tmp_path / "c", status=2).err
    np.save(folder / "X_test.npy", planted["X_test"])
    with pytest.raises(CbmError, match="'X_test' twice"):
        read_bundle(folder, ["X_test"])


def test_import_adds_true_labels_with_gaps(cbm, tmp_path, planted_file):
    (tmp_path / "truth.csv").write_text("id,wing,tail\ntrain/1,1,\ntest/0,NA,0\n")
    cbm("import", planted_file, "--store", tmp_path / "store")
    cbm("import", "--truth", tmp_path / "truth.csv", "--store", tmp_path / "store")
    values = Store(tmp_path / "store").entries("truth")[0].array("values")
    assert values[[0, 1, 400]].tolist() == [[-1, -1], [1, -1], [-1, 0]]


@pytest.fixture
def original(tmp_path, cbm):
    """Images, and writing and importing annotations of them. Image i's box starts at x = i."""
    images = tmp_path / "images"
    for split in ("train", "val"):
        paint_images(images / split, 2)
    (tmp_path / "concepts.json").write_text(json.dumps(LISTS))

    def write(order, with_paths=False):
        for split in ("train", "val"):
            (folder := tmp_path / "notes" / f"toy_{split}").mkdir(parents=True, exist_ok=True)
            for index, (name, i) in enumerate(order):
                path = f"/data/toy/{name}/00{i}.png" if with_paths else None
                path = [path, 7] if with_paths and index % 2 else path  # as Places365's are
                labels = [name, DECODED[name][-i]]
                hits = [{"label": x, "logit": 0.4, "box": [i, 10, 24, 40]} for x in labels]
                (folder / f"{index}.json").write_text(json.dumps([{"img_path": path}, *hits]))

    def run(*rows, status=0):
        options = ["--annotations", tmp_path / "notes", "--concepts", tmp_path / "concepts.json"]
        rows = rows or ("--images", images)
        return cbm("import", *rows, *options, "--store", tmp_path / "store", status=status)

    return SimpleNamespace(images=images, write=write, run=run)


BY_CLASS = [(name, i) for name in COLOURS for i in (0, 1)]
SHUFFLED = [BY_CLASS[i] for i in (5, 0, 3, 1, 4, 2)]


@pytest.mark.parametrize("form", ["sorted", "paths", "listed"])
def test_original_annotations_land_on_their_images(tmp_path, original, form):
    original.write(BY_CLASS if form == "sorted" else SHUFFLED, with_paths=form == "paths")
    lines = [f"{s}/{c}/00{i}.png,{c},{s}" for s in ("train", "val") for c, i in SHUFFLED]
    (original.images / "all.csv").write_text("\n".join(["path,label,split", *lines]))
    original.run("--images", original.images / ("all.csv" if form == "listed" else ""))
    (entry,) = (store := Store(tmp_path / "store")).entries("detections")
    boxes = Boxes.from_table(entry.table("boxes"))
    assert boxes.row.tolist() == list(range(12))
    for name, concept, corners in zip(
        store.rows["id"].to_pylist(), boxes.concept, boxes.corners, strict=True
    ):
        i = int(name[-5])
        assert entry.recipe["concepts"][concept] == LISTS[name.split("/")[1]][-i]
        np.testing.assert_allclose(corners, [i / 48, 0.25, 0.5, 1])
    assert read_labels(entry).present.sum() == 12


def test_annotations_that_skip_the_grey_photos_land_on_the_others(tmp_path, original):
    for shade, split in enumerate(("train", "val")):
        Image.new("L", (48, 40), shade).save(original.images / split / "blue/000.png")
    original.write(BY_CLASS[1:])
    assert "grey photos" in original.run().err
    boxes = Boxes.from_table(Store(tmp_path / "store").entries("detections")[0].table("boxes"))
    assert boxes.row.tolist() == [1, 2, 3, 4, 5, 7, 8, 9, 10, 11]
    np.testing.assert_allclose(boxes.corners[:, 0] * 48, boxes.row % 2, atol=1e-5)


def test_original_annotations_go_with_imported_features(tmp_path, original):
    original.write(SHUFFLED)
    X, y = np.eye(6), [name for name, _ in SHUFFLED]
    np.savez(tmp_path / "a.npz", X_train=X, y_train=y, X_test=X, y_test=y)
    original.run(tmp_path / "a.npz")
    labels = read_labels(Store(tmp_path / "store").entries("labels")[0])
    found = [labels.names[at] for at in labels.present.indices]
    assert found == [LISTS[name][-i] for name, i in SHUFFLED] * 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_turns_with_its_picture(tmp_path, original, orientation):
    picture, exif = Image.new("L", (48, 40)), Image.Exif()
    picture.paste(255, (0, 10, 24, 40))
    exif[0x0112] = orientation
    picture.save(file := original.images / "train/blue/000.png", exif=exif)
    original.write(BY_CLASS)
    original.run()
    boxes = Boxes.from_table(Store(tmp_path / "store").entries("detections")[0].table("boxes"))
    upright = open_image(file)
    np.testing.assert_allclose(boxes.corners[0] * np.tile(upright.size, 2), upright.getbbox())


def test_annotations_that_do_not_suit_the_images_are_refused(tmp_path, original):
    original.write(BY_CLASS[1:] + BY_CLASS[:1])
    assert "do not suit their images" in original.run(status=2).err
    original.write(BY_CLASS[:1] * 6, with_paths=True)
    assert "1.json is of '/data/toy/blue/000.png'" in original.run(status=2).err
    original.write(BY_CLASS)
    (file := tmp_path / "notes/toy_val/3.json").write_text('[{"img_path": null}, {"label": "a"}]')
    assert "3.json (KeyError('logit'))" in original.run(status=2).err
    file.unlink()
    assert "has 5 files, and the 6 images" in original.run(status=2).err
    assert not Store(tmp_path / "store").entries("detections")


@pytest.mark.parametrize(
    ("own", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_work_beyond_a_control_groups_memory_is_refused(tmp_path, monkeypatch, own, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"{2**20}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(own + "\n")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_host_limit", limits._host_limit.__wrapped__)
    limits.require_memory(2**20, "This", "")
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(3 * 2**20))
    with pytest.raises(CbmError, match=r"about 3\.0 MiB of memory, and this machine allows 1\.0"):
        read_array(str(tmp_path / "a.npz"))


def test_a_problem_that_cannot_fit_is_refused_before_it_starts():
    """As when row numbers are passed as the labels."""
    X = np.broadcast_to(np.float32(0), (10**5, 10**7))
    with pytest.raises(CbmError, match=r"100,000 classes × 10,000,000 columns needs about .* TiB"):
        elastic_net_path(X, np.arange(len(X)))


def test_an_accelerator_has_its_own_limit(monkeypatch):
    device = SimpleNamespace(device_kind="card", memory_stats=lambda: {"bytes_limit": 1024})
    monkeypatch.setattr("jax.local_devices", lambda: [device])
    limits.require_memory(2048, "This", "")
    with pytest.raises(CbmError, match=r"the card allows 1\.0 KiB"):
        limits.require_memory(2048, "This", "", on_device=True)


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(limits.MOST_LIST_BYTES + 1)
    with pytest.raises(CbmError, match=r"limit for such a file is 64\.0 MiB"):
        read_concepts(tmp_path / "a.txt")
