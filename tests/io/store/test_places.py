import numpy as np
import pytest
from helpers import paint_images

from cbm_jax import CbmError, CbmWarning
from cbm_jax.io.cub import read_parts
from cbm_jax.io.store.annotations import stored_places
from cbm_jax.io.store.images import store_images
from cbm_jax.io.store.sources import open_images
from cbm_jax.io.store.truth import store_places


@pytest.fixture
def store(tmp_path):
    paint_images(tmp_path / "images/test", 1, seed=1)
    images = open_images(str(paint_images(tmp_path / "images/train", 2).parent))
    return store_images(images, tmp_path / "store")


def test_points_and_boxes_find_their_images(store, tmp_path):
    (file := tmp_path / "places.csv").write_text(
        "Part;Y;X;File name\nbeak;0,25;0,5;test/red/000.png\ntail;1;0;train/blue/001.png\n"
        "tail;;;test/red/000.png\ntail;0;0;gone.png\n"
    )
    with pytest.warns(CbmWarning) as caught:
        names, boxes = stored_places(store_places(store, file))
    assert "no coordinates" in str(caught[0].message)
    assert "'gone.png'" in str(caught[1].message)
    assert (boxes.row.tolist(), [names[at] for at in boxes.concept]) == ([1, 8], ["tail", "beak"])
    assert boxes.corners.tolist() == [[0, 1, 0, 1], [0.5, 0.25, 0.5, 0.25]]

    file.write_text("path,concept,xmin,ymin,xmax,ymax\ntest/red/000.png,rose,0,0.25,0.5,1\n")
    assert stored_places(store_places(store, file)).boxes.corners.tolist() == [[0, 0.25, 0.5, 1]]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("path,part,x,y\ntest/red/000.png,beak,120,80", "line 2.*not as pixels"),
        ("path,part,x,y\ntest/red/000.png,beak,nan,0", "not between 0 and 1"),
        ("path,part,x,y\ntest/red/000.png,beak,0.5,", "not all numbers"),
        ("path,part,x0,y0,x1,y1\ntest/red/000.png,beak,.5,.5,.1,.1", "ends before it begins"),
        ("path,part,x,y\nother.png,beak,0,0", "No row of"),
        ("path,x,y\ntest/red/000.png,0,0", "no header with the columns"),
        ("path,part,x,y", "gives no place"),
    ],
)
def test_a_bad_table_is_named(store, tmp_path, rows, problem):
    (tmp_path / "places.csv").write_text(rows)
    with pytest.raises(CbmError, match=problem):
        store_places(store, tmp_path / "places.csv")


def test_cubs_pixels_become_fractions(tmp_path):
    paint_images(tmp_path / "images", 1, size=(48, 40))
    (tmp_path / "parts").mkdir()
    for name, text in {
        "images.txt": "1 red/000.png\n2 blue/000.png",
        "image_class_labels.txt": "1 1\n2 2",
        "parts/parts.txt": "1 beak\n2 left wing",
        "parts/part_locs.txt": "1 1 0.0 0.0 0\n1 2 12.0 30.0 1\n2 1 24.0 10.0 1",
    }.items():
        (tmp_path / name).write_text(text)
    for folder in (tmp_path, tmp_path / "parts"):
        paths, names, corners = read_parts(folder)
        assert (paths, names) == (["red/000.png", "blue/000.png"], ["left wing", "beak"])
        np.testing.assert_allclose(corners[:, :2], [[0.25, 0.75], [0.5, 0.25]])
