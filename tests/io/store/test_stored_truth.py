"""Class-to-attribute matrices, true concept labels and `.pt` files."""

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from helpers import SHARED, needs_shared

from cbm_jax import CbmError, CbmWarning
from cbm_jax.io.concepts import read_names
from cbm_jax.io.hierarchy import read_hierarchy
from cbm_jax.io.store.store import Store
from cbm_jax.io.store.truth import store_truth
from cbm_jax.io.torch_files import read_pt, write_pt

CLASSES = ["001.Sea_Gull", "002.Crow"]
IDS = ["train/gull/a.jpg", "train/crow/b.jpg", "test/gull/é.jpg", "test/crow/b.jpg"]
TRUTH = [[1, 0], [0, -1], [-1, 1], [0, 0]]


@pytest.fixture
def store(tmp_path):
    rows = pa.table({"id": IDS, "label": [0, 1, 0, 1]})
    return Store.create(tmp_path / "store", CLASSES, {"train": 2, "test": 2}, rows)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("1,0,1\n0,1,1\n", False),
        ("1.000000000000000000e+00,0.0,1\n0,1,TRUE\n", False),
        ("1 0 1\n0  1  1 \n", False),
        ("# white black NA\n1.0e+00 0.0e+00 1.0e+00\n0.0e+00 1.0e+00 1.0e+00\n", True),
        ("crow\t0\t1\t1\nsea gull\t1\t0\t1\n", False),
        ("white,black,NA\n1,0,1\n0,1,1\n", True),
        ("white,black,NA,class\n-1,1,1,crow\n1,-1,1,sea gull\n", True),
        ("Birds, by colour;;;\n\n;white;black;NA\nCrow;0;1;1\n;;;\nSEA GULL;1,0;0;1\n", True),
    ],
)
def test_a_hierarchy_with_or_without_names(saved, text, named):
    names = None if named else saved("white\nblack\nNA\n", "names.txt")
    found = read_hierarchy(saved(text), names, CLASSES)
    assert found == (["white", "black", "NA"], [[0, 2], [1, 2]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,0\n0,0.5\n", "line 3 has the value '0.5'"),
        ("a,b\n1,0\n1,\n", "line 3 lacks a value"),
        ("a,b\n1,0\n0,1\n1,1\n", "3 rows, for 2 classes. Transpose"),
        ("1,0\n0,1\n", "does not name its columns"),
        ("class,a,b\nsea gul,1,0\ncrow,0,1\n", "did you mean 'sea gul'"),
        ("a,b\n1,0\n0,0\n", "no attribute to '002.Crow'"),
    ],
)
def test_a_bad_hierarchy_is_refused(saved, text, message):
    with pytest.raises(CbmError, match=message):
        read_hierarchy(saved(text), None, CLASSES)


@needs_shared
def test_the_published_hierarchy_of_cub():
    folder = SHARED / "data/concept-files"
    matrix = folder / "cub_attrs_per_class_binary_20.npy"
    classes = read_names(folder / "cub_classes.txt")
    found = read_hierarchy(matrix, folder / "cub_attributes_cleaned.txt", classes)
    assert (len(found.concepts), len(found.class_concepts)) == (312, 200)
    assert sum(map(len, found.class_concepts)) == np.load(matrix).sum()


@pytest.mark.parametrize(
    "text",
    [
        "Path,label,white,black\ne\u0301.jpg,gull,NA,1\ngull/a.jpg,gull,1,0\n"
        "C:\\birds\\train\\crow\\b.jpg,crow,0,\n./test/crow/b.jpg,crow,no,0.0\n",
        "Labels\nimage;concept;value\na.jpg;white;1\na.jpg;black;0\ntrain/crow/b.jpg;White;0\n"
        "é.jpg;white;?\né.jpg;black;1\ntest/crow/b.jpg;white;0\ntest/crow/b.jpg;black;0\n",
    ],
    ids=["wide", "long"],
)
def test_truth_from_a_table(store, saved, text):
    entry = store_truth(store, saved(text))
    assert entry.recipe["concepts"] == ["white", "black"]
    assert entry.array("values").tolist() == TRUTH
    assert store.entries("truth") == [entry]


def test_truth_from_cubs_files(store, saved, tmp_path):
    saved("1 has_wing_color::white\n2 has_bill_shape::curved_(up)\n", "attributes.txt")
    saved("1 gull/a.jpg\n2 gull/é.jpg\n3 gull/other.jpg\n", "CUB_200_2011/images.txt")
    lines = "1 1 1 3 2.5\n1 2 0 4 0  1.509\n2 1 0 1 9.1\n2 2 1 2 3.0\n3 1 1 4 1.0\n"
    saved(lines, "CUB_200_2011/attributes/image_attribute_labels.txt")
    with pytest.warns(CbmWarning) as caught:
        entry = store_truth(store, tmp_path / "CUB_200_2011")
    assert "match no image: 'gull/other.jpg'" in str(caught[0].message)
    assert "no true labels for 'train/crow/b.jpg', 'test/crow/b.jpg'" in str(caught[1].message)
    assert entry.recipe["concepts"] == ["wing color white", "bill shape curved (up)"]
    assert entry.array("values").tolist() == [[1, 0], [-1, -1], [-1, 1], [-1, -1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,white\nb.jpg,1\n", "could be any of 'train/crow/b.jpg', 'test/crow/b.jpg'"),
        ("path,white\na.jpg,1\ngull/a.jpg,0\n", "two rows for 'train/gull/a.jpg'"),
        ("path,white\na.jpg,2\n", "line 2 has the value '2'"),
        ("path,white\nz.jpg,1\n", "No row of"),
        ("a.jpg,1,0\n", "has no header"),
        ("path,concept,value\na.jpg,white,1\na.jpg,White,0\n", "line 3 contradicts"),
    ],
)
def test_bad_truth_is_refused(store, saved, text, message):
    with pytest.raises(CbmError, match=message):
        store_truth(store, saved(text))


def test_pt_files_hold_tensors_and_nothing_else(tmp_path):
    torch = pytest.importorskip("torch")
    values = np.arange(6).reshape(2, 3).T
    for dtype, same in [(np.int64, torch.int64), (ml_dtypes.bfloat16, torch.bfloat16)]:
        write_pt(tmp_path / "a.pt", values.astype(dtype))
        assert torch.equal(torch.load(tmp_path / "a.pt"), torch.tensor(values).to(same))
        assert read_pt(tmp_path / "a.pt").dtype == dtype
    torch.save({"x": torch.ones(2, requires_grad=True)}, tmp_path / "b.pt")
    assert read_pt(tmp_path / "b.pt")["x"].tolist() == [1, 1]
    torch.save({"x": tmp_path}, tmp_path / "c.pt")
    with pytest.raises(CbmError, match="holds Python objects"):
        read_pt(tmp_path / "c.pt")
    (tmp_path / "d.pt").write_bytes((tmp_path / "b.pt").read_bytes()[:200])
    with pytest.raises(CbmError, match="damaged"):
        read_pt(tmp_path / "d.pt")
