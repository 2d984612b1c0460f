"""`cbm import` of an image–text model's embeddings, patches and texts."""

import numpy as np
import pytest

import cbm_jax
from cbm_jax.io.store.importing import import_arrays


def test_options_bring_what_concept_data_holds(cbm, scenes, tmp_path):
    np.savez(file := tmp_path / "all.npz", **scenes.for_import())
    (tmp_path / "names.txt").write_text("\n".join(scenes.arrays["concepts"]))
    options = {"labels": "y_train", "test-labels": "y_test", "texts": "texts"}
    options |= {"class-texts": "class_texts", "class-attributes": "class_attributes"}
    for name in ("embeddings", "patches"):
        options |= {name: f"{name}_train", f"test-{name}": f"{name}_test"}
    given = [f"--{option}={file}:{key}" for option, key in options.items()]
    cbm("import", *given, "--concepts", tmp_path / "names.txt", "--store", tmp_path / "store")
    found, expected = cbm_jax.load_data(tmp_path / "store").test, scenes.splits().test
    for name in ("labels", "embeddings", "patches", "texts", "class_texts", "class_attributes"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), err_msg=name)
    assert found.concepts == expected.concepts
    assert isinstance(found.patches, np.memmap)


def test_a_held_out_fifth_keeps_each_images_arrays_together(scenes, tmp_path):
    arrays = {k: v for k, v in scenes.for_import().items() if not k.endswith("_test")}
    store = import_arrays(tmp_path, arrays, dtype="float16")
    test = cbm_jax.load_data(tmp_path).test
    rows = [int(store.rows["id"][row].as_py().removeprefix("train/")) for row in test.rows]
    assert len(rows) == 96
    np.testing.assert_array_equal(test.patches, np.float16(scenes.patches[rows]))
    np.testing.assert_array_equal(test.embeddings, np.float16(scenes.features[rows]))


def test_other_texts_are_another_entry(scenes, tmp_path):
    arrays = scenes.for_import()
    import_arrays(tmp_path, arrays)
    store = import_arrays(tmp_path, arrays | {"texts": -arrays["texts"]})
    assert [len(store.entries(kind)) for kind in ("embeddings", "patches", "texts")] == [1, 1, 2]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("patches_test", None, "'patches_test' must be given too"),
        ("texts", None, "'texts' must be given too"),
        ("patches_train", lambda a: a[:, :3], r"patches_test must be examples × 3 patches"),
        ("patches_train", lambda a: a[..., 1:], "patches × 40 dimensions"),
        ("patches_test", lambda a: a[1:], "patches_test has 239 rows, and y_test 240"),
        ("embeddings_test", lambda a: a * np.nan, r"embeddings_test\[0, 0\] is nan"),
        ("texts", lambda a: a[1:], "texts must be 18 concepts × 40 dimensions"),
        ("class_texts", lambda a: a[1:], "class_texts must be 6 classes"),
        ("class_attributes", lambda a: 2 * a, "Give 0 or 1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(scenes, tmp_path, name, change, message):
    arrays = scenes.for_import()
    array = arrays.pop(name)
    with pytest.raises(cbm_jax.CbmError, match=message):
        import_arrays(tmp_path / "store", arrays | ({name: change(array)} if change else {}))
    assert not (tmp_path / "store").exists()


def test_patches_must_make_a_square(scenes, tmp_path):
    arrays = {k: v[:, :3] if "patches" in k else v for k, v in scenes.for_import().items()}
    with pytest.raises(cbm_jax.CbmError, match=r"3 patches\. Give a square grid"):
        import_arrays(tmp_path, arrays)
