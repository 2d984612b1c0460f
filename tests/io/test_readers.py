"""Concept files, image folders and array files."""

import http.server
import json
import threading
import unicodedata
from hashlib import sha256

import numpy as np
import pytest
from helpers import SHARED, needs_shared, paint_images
from PIL import Image

from cbm_jax import CbmError, CbmWarning, fit, load_data
from cbm_jax.data.names import name_codes, readable_class_name
from cbm_jax.io.arrays import read_array, read_bundle
from cbm_jax.io.concepts import ConceptSet, read_concepts, read_names
from cbm_jax.io.download import fetch
from cbm_jax.io.images import open_image, scan_images
from cbm_jax.io.store.importing import import_arrays


def written(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_flat_list_however_it_was_saved(tmp_path, encoding, newline):
    text = newline.join(["  café   crème ", "", "long, thin tail", "null", "007", ""])
    found = read_concepts(written(tmp_path, "list.txt", text.encode(encoding)))
    assert found == ConceptSet(["café crème", "long, thin tail", "null", "007"], {})


def test_show_prints_what_was_understood(cbm, tmp_path):
    decomposed = unicodedata.normalize("NFD", "riḍā")
    text = f'{{"cat": ["a Tail", "riḍā"], "dog": ["tail.", "{decomposed}"], "cat": ["A-line"]}}'
    outcome = cbm("concepts", "show", written(tmp_path, "c.json", text), "--json")
    assert json.loads(outcome.out) == {
        "concepts": ["a Tail", "riḍā", "A-line"],
        "classes": {"cat": ["a Tail", "riḍā", "A-line"], "dog": ["a Tail", "riḍā"]},
    }
    assert "tail. → a Tail" in outcome.err
    assert "3 concepts in 2 classes" in cbm("concepts", "show", tmp_path / "c.json").out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"cat": ["tail",]}', "not valid JSON.*line 1"),
        ("a.json", '{"cat": "tail"}', "class 'cat': expected a list"),
        ("a.json", '{"cat": [7]}', "quoted text, not 7"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.txt", "\n \n", "no concepts"),
        ("a.txt", b"\x89PNG\0\0", "not text"),
        ("a.toml", "cat = []", "not read from .toml"),
    ],
    ids=range(7),
)
def test_bad_concept_files(tmp_path, name, content, message):
    with pytest.raises(CbmError, match=message):
        read_concepts(written(tmp_path, name, content))


def test_classes_match_across_case_underscores_and_number_prefixes():
    lists = ConceptSet(["a", "b", "c"], {"Black footed Albatross": ["a"], "eel": ["b"], "x": ["c"]})
    with pytest.warns(CbmWarning, match="no images: 'x'"):
        found = lists.for_classes(["EEL", "001.Black_footed_Albatross"])
    assert found == ConceptSet(["b", "a"], {"EEL": ["b"], "001.Black_footed_Albatross": ["a"]})
    with pytest.raises(CbmError, match=r"'eels' \(did you mean 'eel'"):
        lists.for_classes(["eels"])
    with pytest.raises(CbmError, match="any of 'Crane', 'crane'"):
        ConceptSet(["a"], {"Crane": ["a"], "crane": ["a"]}).for_classes(["CRANE"])


@needs_shared
@pytest.mark.filterwarnings("ignore:Merged spellings")
@pytest.mark.parametrize(
    ("name", "classes"), [("cifar100", 100), ("cub", 200), ("imagenet", 1000), ("places365", 365)]
)
def test_the_authors_lists_serve_their_classes(name, classes):
    names = read_names(SHARED / "data" / "concept-files" / f"{name}_classes.txt")
    lists = read_concepts(SHARED / "data" / "concept-files" / f"{name}_per_class.json")
    told_apart = name_codes([f"n{at:04}" for at in range(classes)], names)
    found = lists.for_classes(told_apart).classes
    assert len(found) == classes
    assert list(found.values()) == list(map(lists.for_classes(names).classes.get, names))


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ({"": 10}, (24, 0, 6)),
        ({"train": 4, "val": 2}, (12, 0, 6)),
        ({"Train": 4, "validation": 1, "test": 2}, (12, 3, 6)),
        ({"train": 5}, (12, 0, 3)),
    ],
)
def test_split_folders(tmp_path, folders, sizes):
    for folder, count in folders.items():
        paint_images(tmp_path / folder, count)
    images = scan_images(tmp_path)
    assert tuple(images.sizes.values()) == sizes
    assert [images.classes[i] for i in images.labels] == [i.split("/")[-2] for i in images.ids]
    assert np.bincount(images.labels[-sizes[2] :]).tolist() == [sizes[2] // 3] * 3
    if len(folders) > 1:
        assert all(name.startswith(list(folders)[-1]) for name in images.ids[-sizes[2] :])


def test_a_class_may_be_called_train(tmp_path):
    (paint_images(tmp_path, 3) / "red").rename(tmp_path / "train")
    assert scan_images(tmp_path).classes == ["blue", "green", "train"]


def test_strays_are_skipped_and_anything_else_left_out_is_named(tmp_path):
    paint_images(tmp_path, 3)
    for stray in (".DS_Store", "red/._000.png", "red/Thumbs.db", "red/notes.txt"):
        written(tmp_path, stray, "x")
    (tmp_path / "empty").mkdir()
    (tmp_path / "red/000.png").rename(tmp_path / "red/000.PNG")
    with pytest.warns(CbmWarning) as caught:
        assert len(scan_images(tmp_path).ids) == 9
    assert [str(w.message).split(": ")[-1] for w in caught] == ["'empty'.", "'red/notes.txt'."]


def test_splits_must_share_their_classes(tmp_path):
    paint_images(tmp_path / "train", 2)
    (paint_images(tmp_path / "test", 2) / "red").rename(tmp_path / "test" / "rouge")
    with pytest.raises(CbmError, match="no training images of 'rouge'"):
        scan_images(tmp_path)


def test_class_names_replace_folder_codes(tmp_path):
    assert scan_images(paint_images(tmp_path, 2), ["z", "y", "x"]).classes == ["z", "y", "x"]
    with pytest.raises(CbmError, match="3 classes, but 2 names"):
        scan_images(tmp_path, ["z", "y"])


def test_names_of_the_folders_themselves_go_by_name(tmp_path):
    paint_images(tmp_path, 2)
    assert scan_images(tmp_path, ["Red", "Blue", "Green"]).classes == ["Blue", "Green", "Red"]
    with pytest.raises(CbmError, match="give 'red', 'blue' to another class"):
        scan_images(tmp_path, ["red", "blue", "lime"])


def test_classes_of_one_name_are_told_apart_and_share_its_concepts(tmp_path):
    classes = scan_images(paint_images(tmp_path, 2), ["crane", "stork", "crane"]).classes
    assert classes == ["crane (#blue)", "stork", "crane (#red)"]
    assert list(map(readable_class_name, classes)) == ["crane", "stork", "crane"]
    lists = ConceptSet(["jib", "bill"], {"crane": ["jib"], "stork": ["bill"]})
    assert lists.vocabulary(classes).class_concepts == [[0], [1], [0]]


def test_classes_of_one_name_train(tmp_path):
    y = np.arange(60) % 3
    arrays = {"X_train": np.eye(3)[y] + np.random.default_rng(0).normal(0, 0.01, (60, 3))}
    import_arrays(tmp_path / "s", arrays | {"y_train": y}, class_names=["crane", "stork", "crane"])
    data = load_data(tmp_path / "s")
    predicted = fit(data.train, "probe").predict(np.eye(3))
    assert predicted.tolist() == ["crane (#0)", "stork", "crane (#2)"]


def test_pictures_open_as_a_viewer_shows_them(tmp_path):
    def pixel(image, name="a.png", **options):
        image.save(tmp_path / name, **options)
        return open_image(tmp_path / name).getpixel((0, 0))

    assert pixel(Image.fromarray(np.full((2, 2), 257 * 100, np.uint16))) == (100,) * 3
    assert pixel(Image.new("RGBA", (2, 2), (9, 9, 9, 0))) == (255,) * 3
    assert pixel(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "a.tif") == (0, 255, 255)
    turned = Image.Exif()
    turned[0x0112] = 6
    assert pixel(Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)), exif=turned) == (3,) * 3


def test_array_files(tmp_path):
    np.savez(tmp_path / "two.npz", a=[1], b=[2])
    np.save(tmp_path / "a.npy", [3])
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    assert read_array(f"{tmp_path}/two.npz:b") == [2]
    with pytest.warns(CbmWarning, match="'pickled'"):
        assert isinstance(read_bundle(tmp_path, ["a"])["a"], np.memmap)
    for source, message in {
        "two.npz": "holds 'a', 'b'",
        "pickled.npy": "not Python objects",
        "absent.npy": "does not exist",
        written(tmp_path, "cut.npz", (tmp_path / "two.npz").read_bytes()[:90]): "Cannot read",
    }.items():
        with pytest.raises(CbmError, match=message):
            read_array(str(tmp_path / source))


def test_arrays_are_found_under_their_usual_spellings(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=[1], Y_valid=[2], test_labels=[3])
    assert read_bundle(tmp_path / "a.npz", ["X_train"], ["y_val", "y_test"]) == {
        "X_train": [1],
        "y_val": [2],
        "y_test": [3],
    }


def test_a_heading_does_not_shift_the_class_names(tmp_path, planted):
    with pytest.raises(CbmError, match="If 'Animals' is a heading"):
        import_arrays(tmp_path / "s", planted, class_names=["Animals", "ant", "bee", "cat", "dog"])


def test_a_pinned_download_is_checked_and_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_JAX_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path == "/list.txt" else 404)
            self.end_headers()
            self.wfile.write(b"tail\n")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, digest = f"http://127.0.0.1:{server.server_port}", sha256(b"tail\n").hexdigest()
        try:
            assert [fetch(f"{url}/list.txt", digest).read_text() for _ in "12"] == ["tail\n"] * 2
            assert len(requests) == 1
            with pytest.raises(CbmError, match=f"not the file that the config pins.*{digest}"):
                fetch(f"{url}/list.txt", "0" * 64)
            with pytest.raises(CbmError, match=r"404.*save it as"):
                fetch(f"{url}/other.txt", digest)
        finally:
            server.shutdown()
    assert len(list(tmp_path.rglob("*.txt"))) == 1


def test_splits_under_other_names_are_not_silently_taken_as_classes(tmp_path):
    for name in ("learn", "holdout"):
        paint_images(tmp_path / name, 2)
    with pytest.raises(CbmError, match=r"'holdout', 'learn', which look like splits.*class_names"):
        scan_images(tmp_path)
    assert scan_images(tmp_path, ["holdout", "learn"]).classes == ["holdout", "learn"]


def test_pixels_without_a_set_range_are_not_guessed_at(tmp_path):
    Image.fromarray(np.ones((2, 2), np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(CbmError, match="32-bit"):
        open_image(tmp_path / "a.tif")


def test_classes_that_differ_in_their_numbers_do_not_share_a_numbered_list():
    with pytest.raises(CbmError, match="both match '10 euro'"):
        ConceptSet(["a"], {"10 euro": ["a"]}).for_classes(["10_euro", "20_euro"])


@needs_shared
@pytest.mark.filterwarnings("ignore:Merged spellings")
def test_every_published_list_reads():
    files = (SHARED / "data" / "concept-files").glob("*.[tj]*")
    found = {file.stem: read_concepts(file) for file in files}
    assert len(found["cub_filtered"].concepts) == 684  # of 723 lines
    assert len(found["imagenet_per_class"].classes) == 998
    assert any("riḍā" in name for name in found["imagenet_filtered"].concepts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("species,concept\ncat,tail", "no header with the columns 'class', 'concept'"),
        ("class,concept\ncat,tail\n,paw", "line 3 lacks a class"),
        ("class,concept\ncat,long, thin tail", "line 2 has 3 cells"),
    ],
)
def test_a_concept_table_is_not_guessed_at(tmp_path, text, message):
    with pytest.raises(CbmError, match=message):
        read_concepts(written(tmp_path, "a.csv", text))


def test_a_lone_concept_column_is_a_flat_list(tmp_path):
    found = read_concepts(written(tmp_path, "a.csv", 'Concept\n"long, thin tail"\nNA\n'))
    assert found == ConceptSet(["long, thin tail", "NA"], {})
