"""Entries, imported stores, and labels made from boxes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cbm_jax import CbmError, load_data
from cbm_jax.data.places import Boxes
from cbm_jax.io.store.annotations import read_crops, read_labels
from cbm_jax.io.store.dataset import find_sources
from cbm_jax.io.store.entry import PlannedEntry
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.io.store.store import Store
from cbm_jax.precompute.crops import choose_crops

ORIGIN = {"model": "m", "revision": "r1", "weights": "w1", "preprocessing": {"size": 224}}


def count(rows, advance):
    return {"numbers": np.array(rows)}


def test_a_resumed_entry_refuses_other_weights(tmp_path):
    plan = PlannedEntry(tmp_path, "features", {})
    assert plan.fill(ORIGIN, 200, count, "", shard=(0, 2)) is None
    with pytest.raises(CbmError, match=r"other weights.*revision r1"):
        plan.fill(ORIGIN | {"weights": "w2"}, 200, count, "")
    with pytest.raises(CbmError, match=r"prepares images otherwise.*'size'"):
        plan.fill(ORIGIN | {"preprocessing": {"size": 256}}, 200, count, "")
    assert plan.fill(ORIGIN, 200, count, "").array("numbers").tolist() == list(range(200))


def test_writers_at_the_same_time_leave_one_whole_entry(tmp_path):
    def write(shard):
        return PlannedEntry(tmp_path, "features", {}).fill(ORIGIN, 5000, count, "", shard)

    with ThreadPoolExecutor(5) as pool:
        entries = list(pool.map(write, [(0, 1), (0, 1), (0, 3), (1, 3), (2, 3)]))
    assert entries[0].array("numbers").tolist() == list(range(5000))
    assert list(tmp_path.glob("[!.]*")) == [entries[0].path]


def test_import_keeps_every_value(cbm, tmp_path, planted):
    np.savez(tmp_path / "all.npz", **planted)
    cbm("import", tmp_path / "all.npz", "--store", tmp_path / "store")
    sources = find_sources(Store(tmp_path / "store"), ("features", "labels"))

    def both(letter):
        return np.concatenate([planted[f"{letter}_train"], planted[f"{letter}_test"]])

    np.testing.assert_array_equal(sources.features.array("features"), both("X"))
    np.testing.assert_array_equal(sources.store.labels, both("y"))
    np.testing.assert_array_equal(read_labels(sources.labels).present.toarray(), both("C"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_import_from_separate_files_holds_out_a_test_split(cbm, tmp_path, planted, dtype):
    names = np.array(["d", "c", "b", "a"])[planted["y_train"]]
    np.save(tmp_path / "x.npy", planted["X_train"])
    np.savez(tmp_path / "rest.npz", y=names, c=planted["C_train"] * 0.7)
    arrays = {"features": "x.npy", "labels": "rest.npz:y", "concept-labels": "rest.npz:c"}
    options = [f"--{option}={tmp_path / source}" for option, source in arrays.items()]
    cbm("import", *options, "--store", tmp_path / "store", "--dtype", dtype)
    sources = find_sources(store := Store(tmp_path / "store"), ("features", "labels"))
    rows = [int(name.split("/")[1]) for name in store.rows["id"].to_pylist()]
    assert store.sizes == {"train": 320, "val": 0, "test": 80}
    assert [store.classes[label] for label in store.labels] == names[rows].tolist()
    features = sources.features.array("features")
    assert features.dtype.name == dtype
    np.testing.assert_allclose(features.astype(float), planted["X_train"][rows], 0.01, 1e-6)
    assert (read_labels(sources.labels).present.toarray() == planted["C_train"][rows]).all()
    assert read_labels(sources.labels, 0.8).present.nnz == 0


def test_imported_groups_stay_on_one_side(cbm, tmp_path, planted):
    arrays = {name: planted[name] for name in ("X_train", "y_train")}
    np.savez(tmp_path / "a.npz", **arrays, groups=(patients := np.arange(400) % 40))
    cbm("import", tmp_path / "a.npz", "--store", tmp_path / "store")
    data = load_data(tmp_path / "store")
    rows = [int(name.split("/")[1]) for name in Store(tmp_path / "store").rows["id"].to_pylist()]
    train, test = np.split(patients[rows], [len(data.train)])
    assert (len(test), set(train) & set(test)) == (80, set())
    assert len(set(zip(data.train.groups, train, strict=True))) == len(set(data.train.groups)) == 32
    divided = planted | {"groups_train": patients, "groups_test": 39 + np.arange(200)}
    with pytest.raises(CbmError, match="The groups '39' are in more than one split"):
        import_arrays(tmp_path / "other", divided)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda a: a.pop("y_test"), {}, "'y_test' must be given"),
        (lambda a: a.pop("C_train"), {}, "'C_train' must be given"),
        (lambda a: a.update(X_test=a["X_test"][:, 1:]), {}, "X_test has 15"),
        (lambda a: a.update(y_test=a["y_test"] + 1), {}, "y_test has the labels 4"),
        (lambda a: a.update(C_train=a["C_train"][1:]), {}, "C_train has 399 rows"),
        (lambda a: a.update(C_test=a["C_test"] * 0 - 1), {}, r"C_test\[0, 0\] is -1"),
        (lambda a: a.update(X_test=a["X_test"] * np.nan), {}, r"X_test\[0, 0\] is nan"),
        (lambda a: a.update(X_test=a["X_test"] * 1e6), {"dtype": "float16"}, "too large"),
        (len, {"concept_names": ["a"]}, "1 concepts are named"),
        (len, {"class_names": ["a", "b"]}, "labels run from 0 to 3"),
    ],
)
def test_a_bad_import_writes_nothing(tmp_path, planted, change, options, message):
    change(arrays := dict(planted))
    with pytest.raises(CbmError, match=message):
        import_arrays(tmp_path / "store", arrays, **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_things_is_not_made_a_store(tmp_path, planted):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(CbmError, match="exists and is not a store"):
        import_arrays(tmp_path, planted)


def test_damage_and_newer_formats_get_a_clear_message(tmp_path, planted_store):
    store = shutil.copytree(planted_store, tmp_path / "store")
    (file,) = store.glob("features-*/features.npy")
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(CbmError, match=r"features\.npy is missing or damaged"):
        find_sources(Store(store)).features.array("features")
    manifest = json.loads((store / "manifest.json").read_text())
    (store / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(CbmError, match=r"format 99.*Upgrade"):
        Store(store)


def test_validation_is_stratified_seeded_and_apart_from_training(planted_store):
    splits = load_data(planted_store)
    (train, val), (_, again), (_, other) = (splits.for_training(seed) for seed in (0, 0, 1))
    assert np.bincount(val.class_indices).tolist() == [10] * 4
    assert sorted([*train.rows, *val.rows]) == list(range(400))
    assert val.rows.tolist() == again.rows.tolist() != other.rows.tolist()
    folds = [splits.for_training(fold=(i, 5))[1] for i in range(5)]
    assert sorted(row for fold in folds for row in fold.rows) == list(range(400))
    assert all(np.bincount(fold.class_indices).tolist() == [20] * 4 for fold in folds)


def boxes(*items):
    row, concept, score, corners = map(np.array, zip(*items, strict=True))
    return Boxes(row, concept, score, corners.astype(float))


def test_a_crop_is_labelled_with_the_concepts_whose_boxes_it_overlaps(tmp_path):
    found = boxes(
        (0, 0, 0.9, (0, 0, 0.5, 0.5)),
        (0, 1, 0.9, (0, 0, 0.5, 0.3)),  # IoU 0.6
        (0, 2, 0.9, (0, 0, 0.5, 0.2)),  # IoU 0.4
        (0, 3, 0.2, (0, 0, 0.5, 0.5)),
        (1, 2, 0.4, (0, 0, 0.5, 0.5)),
    )
    recipe, origin = {"concepts": list("abcd"), "rows": 3}, {"floor": 0.1, "threshold": 0.3}
    detections = PlannedEntry(tmp_path, "detections", recipe).write(
        origin, {"boxes": found.to_table()}
    )
    parts = {"boxes": found.take([0, 4]).to_table(), "features": np.eye(2)}
    crops = PlannedEntry(tmp_path, "crops", {}).write({}, parts)

    assert read_labels(detections).present.toarray().tolist() == [
        [1, 1, 1, 0],
        [0, 0, 1, 0],
        [0] * 4,
    ]
    for threshold, expected in {
        0.1: [[1, 1, 0, 1], [0, 0, 1, 0]],
        0.3: [[1, 1, 0, 0], [0, 0, 1, 0]],
        0.5: [[1, 1, 0, 0]],
        0.95: [],
    }.items():
        assert read_crops(crops, detections, threshold).present.toarray().tolist() == expected
    with pytest.raises(CbmError, match="lower floor"):
        read_labels(detections, 0.05)


def test_crops_are_uniform_over_concepts_however_many_boxes_each_has():
    concepts = [0, 1, 1, 1, 1]
    found = boxes(*[(r, c, i, (0, 0, 1, 1)) for r in range(4000) for i, c in enumerate(concepts)])
    shares = np.bincount(choose_crops(found, 1).score) / 4000
    np.testing.assert_allclose(shares, [1 / 2, *[1 / 8] * 4], atol=0.025)
    assert (choose_crops(found, 2).concept.reshape(-1, 2).sum(axis=1) == 1).all()
