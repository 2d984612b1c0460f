"""True concept labels: categories, -1, a table for each split, and class majorities."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import SHARED, needs_shared

from cbm_jax import CbmError, CbmWarning
from cbm_jax.data.concept_labels import ArrayAnnotations, MatchedLabels
from cbm_jax.data.groups import ConceptGroup
from cbm_jax.io.columns import MINUS_ONE, TableSettings, flag
from cbm_jax.io.store.annotations import concept_groups
from cbm_jax.io.store.sources import open_images
from cbm_jax.io.store.store import Store
from cbm_jax.io.store.truth import store_truth
from cbm_jax.io.truth import read_truth


@pytest.fixture
def saved(tmp_path):
    def save(text, name="truth.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


def store_of(path, ids, labels, train):
    sizes = {"train": train, "test": len(ids) - train}
    return Store.create(
        path / "store", sorted(set(labels)), sizes, pa.table({"id": ids, "label": labels})
    )


@pytest.mark.parametrize(
    "texts",
    [
        ["path,granule_colour,has_vacuole\na,red,yes\nb,pink,no\nc,NA,\nd,red,no"],
        [
            "path,granule_colour,has_vacuole\na,red,yes\nb,pink,no",
            "Has Vacuole;Granule Colour;label;path\n;;x;c\nFALSE;red;y;d",
        ],
        [
            "path,concept,value\na,granule_colour,red\nb,granule_colour,pink\na,has_vacuole,1\n"
            "b,has_vacuole,0\nc,has_vacuole,?\nd,granule_colour,red\nd,has_vacuole,0"
        ],
    ],
    ids=["wide", "two files", "long"],
)
def test_a_column_of_words_is_a_group(saved, texts):
    truth = read_truth([saved(text, f"{i}.csv") for i, text in enumerate(texts)], TableSettings())
    colours = ["granule colour: pink", "granule colour: red"]
    assert truth.concepts == [*colours, "has vacuole"]
    assert truth.groups == [ConceptGroup("granule colour", colours, ["pink", "red"], True)]
    assert truth.values.tolist() == [[0, 1, 1], [1, 0, 0], [-1, -1, -1], [0, 1, 0]]


def test_columns_are_chosen_and_numbers_are_categories_only_when_asked(saved):
    file = saved("id,age,grade,round\na,61,0,1\nb,47,2,0\n")
    with pytest.raises(CbmError, match="line 2 has the value '61' in the column 'age'"):
        read_truth([file], TableSettings())
    truth = read_truth([file], TableSettings(concepts=["round"], categorical=["grade"]))
    assert truth.concepts == ["round", "grade: 0", "grade: 2"]
    with pytest.raises(CbmError, match="line 4 has the value 'yse' in the column 'round'"):
        read_truth([saved("id,round\na,yes\nb,no\nc,yse")], TableSettings())


@pytest.mark.parametrize("cells", ["Y,N,y", "T,F,T", "x,,X", "✓,,✓"])
def test_shorthand_for_yes_and_no_is_one_concept(saved, cells):
    files = [
        saved(f"id,round\n{i},{cell}\n", f"{i}.csv") for i, cell in enumerate(cells.split(","))
    ]
    truth = read_truth(files, TableSettings())
    assert (truth.concepts, truth.values.tolist()) == (["round"], [[1], [0], [1]])


def test_letters_among_others_and_stray_full_stops_are_categories(saved):
    with pytest.warns(CbmWarning, match=r"red\. → red"):
        truth = read_truth([saved("id,axis,hue\na,X,red\nb,Y,red.\nc,Y,pink")], TableSettings())
    assert truth.concepts == ["axis: X", "axis: Y", "hue: pink", "hue: red"]
    assert truth.values.tolist() == [[1, 0, 0, 1], [0, 1, 0, 1], [0, 1, 1, 0]]


def test_a_table_that_is_cut_off_in_its_last_row_is_named(saved):
    with pytest.raises(CbmError, match="line 3 ends after 2 of 3 cells"):
        read_truth([saved("id,a,b\nx,1,0\ny,0")], TableSettings())
    ragged = read_truth([saved("id,a,b\nx,1\ny,0,1\nz,0")], TableSettings())
    assert ragged.values.tolist() == [[1, -1], [0, 1], [0, -1]]


def test_labels_under_other_names_are_not_matched_by_position():
    labels = ArrayAnnotations(np.eye(2), ["wing", "beak"]).labels()
    with pytest.raises(CbmError, match="Give both the same names"):
        MatchedLabels.of(labels, ["bill", "pinion"])


def test_import_takes_the_tables_settings_and_ignores_no_option(cbm, saved, tmp_path):
    store = store_of(tmp_path, ["a", "b"], [0, 1], train=1)
    command = ["import", "--store", store.path, "--truth", saved("id,round\na,-1\nb,0")]
    assert "--set table.uncertain=missing" in cbm(*command, status=2).err
    cbm(*command, "--set", "table.uncertain=present")
    assert store.entries("truth")[0].array("values").tolist() == [[1], [0]]
    for idle in (["--set", "seed=1"], ["--concepts", "a.txt"], ["--dtype", "float16"]):
        assert "no effect" in cbm(*command, *idle, status=2).err


def test_free_text_is_not_a_concept(saved):
    rows = "".join(f"{i},note {i},{i % 2}\n" for i in range(30))
    with pytest.warns(CbmWarning, match="'comment' of truth.csv is not used"):
        assert read_truth([saved("id,comment,round\n" + rows)], TableSettings()).concepts == [
            "round"
        ]


def test_attribute_and_value_names_are_groups_where_several_may_hold(saved):
    truth = read_truth(
        [saved("id,has_wing_color::red,has_wing_color::buff\na,1,1")], TableSettings()
    )
    assert truth.groups == [ConceptGroup("wing color", truth.concepts, ["red", "buff"], False)]


@pytest.mark.parametrize(
    "text",
    ["image_id,Bald,Young\na.jpg,-1,1\nb.jpg,1,-1", "2\nBald Young \na.jpg -1  1\nb.jpg  1 -1"],
)
def test_minus_one_is_absent_where_there_is_no_zero(saved, text):
    truth = read_truth([saved(text, "list.txt")], TableSettings())
    assert (truth.concepts, truth.values.tolist()) == (["Bald", "Young"], [[0, 1], [1, 0]])


def test_minus_one_beside_zero_needs_a_setting(saved):
    file = saved("id,a,b\nx,-1,1\ny,1,0")
    with pytest.raises(CbmError, match=r"both 0 and -1.*table\.uncertain"):
        read_truth([file], TableSettings())
    assert read_truth([file], TableSettings(uncertain="missing")).values.tolist() == [
        [-1, 1],
        [1, 0],
    ]


def test_rows_find_their_images_without_a_suffix_or_by_their_tables_folder(saved, tmp_path):
    store = store_of(tmp_path, ["train/0.jpg", "train/1.png", "test/0.jpg"], [0, 1, 0], train=2)
    files = [
        saved("id,a\n0,1\n1,0", "train/metadata.csv"),
        saved("id,a\n0.jpg,?", "test/metadata.csv"),
    ]
    assert store_truth(store, files).array("values").tolist() == [[1], [0], [-1]]


def test_class_majorities_are_of_the_training_images(saved, tmp_path, capsys):
    store = store_of(tmp_path, list("abcdefg"), [0, 0, 0, 1, 1, 0, 1], train=5)
    rows = ("a,1,1,0", "b,1,0,0", "c,0,0,1", "d,1,1,1", "e,0,,1", "f,0,1,1", "g,0,1,1")
    file = saved("\n".join(["id,wing::red,wing::buff,crest", *rows]))
    entry = store_truth(store, file, majority=2)
    assert entry.recipe["concepts"] == concept_groups(entry)[0].concepts == ["wing::red"]
    assert "1 of 3 concepts" in capsys.readouterr().err
    by_class = np.array([[1, 0, 0], [1, 1, 1]])
    assert (store_truth(store, file, majority=1).array("values") == by_class[store.labels]).all()


@needs_shared
def test_the_published_cell_tables_need_no_settings():
    images = open_images(str(SHARED / "data" / "cells"))
    truth = read_truth(images.tables, TableSettings())
    assert (len(images.classes), len(images.ids), all(images.sizes.values())) == (5, 1718, True)
    assert (len(truth.groups), len(truth.concepts)) == (9, 29)
    assert sorted(truth.paths) == sorted(images.ids)


def test_flags_may_be_written_with_an_exponent():
    cells = ["1.0E+00", "0E-01", "-0.0", "-1e0", "1e1", "1e-01"]
    assert list(map(flag, cells)) == [1, 0, 0, MINUS_ONE, None, None]
