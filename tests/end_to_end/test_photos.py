"""From a folder of pictures to explanations, with tiny models."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import paint_images
from PIL import Image

from cbm_jax import CbmError, load, load_data, run
from cbm_jax.data.places import Boxes
from cbm_jax.io.store.dataset import find_sources
from cbm_jax.io.store.store import Store
from cbm_jax.precompute import detecting, pretrained

pytest.importorskip("transformers")

import tiny_models

from cbm_jax.precompute.backbones import Backbone

CONCEPTS = {
    "Blue": ["sky", "sea", "round"],
    "green": ["leaf", "moss", "round"],
    "red": ["rose", "brick"],
    "mauve": ["plum"],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    (root / "concepts.json").write_text(json.dumps(CONCEPTS))
    return SimpleNamespace(
        embed=["--backbone", tiny_models.vision(root / "backbone")],
        annotate=[
            "--detector",
            tiny_models.owl(root / "owl"),
            "--concepts",
            root / "concepts.json",
        ],
        dino=tiny_models.grounding_dino(root / "dino"),
    )


@pytest.fixture
def images(tmp_path):
    return paint_images(tmp_path / "images", per_class=50)


def features_in(store):
    return np.array(find_sources(Store(store)).features.array("features"))


def boxes_in(store):
    return Boxes.from_table(
        find_sources(Store(store), ("features", "labels")).labels.table("boxes")
    )


@pytest.mark.slow
def test_run_explain_and_rerun(cbm, tmp_path, images, models, monkeypatch):
    out = tmp_path / "run"
    command = [
        "run",
        "--images",
        images,
        *models.embed,
        *models.annotate,
        "--method=vlg-cbm",
        "--out",
        out,
        "--nec",
        "1,2",
    ]
    first = cbm(*command, "--set", "train.epochs=30")
    assert "no images: 'mauve'" in first.err
    assert "random CBL" in first.out
    assert "Dense probe" in first.out
    assert json.loads((out / "metrics.json").read_text())["accuracy"] > 0.9
    assert json.loads((out / "run.json").read_text())["training"]["crop_probability"] == 0.2

    store, model = Store(out / "store"), load(out)
    row = store.split("test")[-1]
    (expected,) = model.explain(features_in(store.path)[[row]])
    shown = cbm("explain", out, images / store.rows["id"][row].as_py()).out
    assert f": {expected.label} (" in shown
    assert f"{expected.reasons[0].text} " in shown
    assert f"{expected.logit:+.2f}" in shown
    assert "remainder" in shown

    other = tiny_models.vision(tmp_path / "other", seed=1)
    refused = cbm("explain", out, images / "red/000.png", "--checkpoint", other, status=2)
    assert "other weights" in refused.err

    for module in (pretrained, detecting):
        monkeypatch.setattr(module, "needs_extra", None)  # loading any model would fail
    assert cbm(*command, "--set", "train.epochs=30").out == first.out


@pytest.mark.filterwarnings("ignore:.*no images")
@pytest.mark.filterwarnings("ignore:NEC 1 is pruned")  # a class's concepts have the same labels
def test_from_python_a_model_is_trained_on_photos_and_shown_one(tmp_path, models, capsys):
    images = paint_images(tmp_path / "images", per_class=12)
    _, detector, _, concepts = models.annotate
    given = {
        "method": "vlg-cbm",
        "backbone": models.embed[1],
        "detector": detector,
        "concepts": concepts,
    }
    model = run(images=images, out=tmp_path / "run", nec=[1], baselines=False, **given)
    test = load_data(tmp_path / "run" / "store").test
    paths = [images / test.image_name(row) for row in test.rows]
    np.testing.assert_allclose(model.embed(paths), test.features, atol=1e-4)
    capsys.readouterr()
    model.embed(paths[0])
    assert capsys.readouterr() == ("", "")

    model.save(tmp_path / "saved")
    with Image.open(paths[0]) as photo:
        features = load(tmp_path / "saved").embed([photo, str(paths[-1])])
    np.testing.assert_allclose(features, test.features[[0, -1]], atol=1e-4)
    assert model.predict(features).tolist() == ["blue", "red"]

    (broken := tmp_path / "broken.png").write_bytes(b"no picture")
    with pytest.raises(CbmError, match=r"images\[1\].*broken\.png"):
        model.embed([paths[0], broken])
    with pytest.raises(CbmError, match=r"no file .*absent\.png"):
        model.embed(tmp_path / "absent.png")


def test_a_stores_own_concepts_serve_a_comparison_that_names_its_images(cbm, tmp_path, models):
    images = paint_images(tmp_path / "images", per_class=5)
    data = ["--images", images, "--store", tmp_path / "store"]
    cbm("annotate", *data, *models.annotate)
    chosen = {"embed.backbone": models.embed[1], "annotate.detector": models.annotate[1]}
    options = [f"--set={key}={value}" for key, value in chosen.items()]
    options += ["--set=embed.crops=0", "--set=train.epochs=1", "--nec=1", "--seeds=0"]
    done = cbm("compare", *data, *options, "--methods", "vlg-cbm", "--out", tmp_path / "out")
    assert "vlg-cbm" in done.out
    assert "Detecting" not in done.err


@pytest.mark.parametrize("prompts", ["class", "all"])
@pytest.mark.parametrize("detector", ["owl", "dino"])
def test_prompts_decide_which_concepts_an_image_is_asked_about(
    cbm, tmp_path, models, prompts, detector
):
    images, store = paint_images(tmp_path / "images", 3), tmp_path / "store"
    _, owl, *concepts = models.annotate
    options = [
        "--detector",
        models.dino if detector == "dino" else owl,
        *concepts,
        "--prompts",
        prompts,
        "--set",
        "annotate.floor=0",
    ]
    cbm("annotate", "--images", images, "--store", store, "--method=vlg-cbm", *options)
    (entry,) = Store(store).entries("detections")
    boxes, names = Boxes.from_table(entry.table("boxes")), entry.recipe["concepts"]
    assert set(boxes.row) == set(Store(store).split("train"))
    asked = {names[concept] for concept in boxes.concept[boxes.row == boxes.row.max()]}
    assert asked == ({"rose", "brick"} if prompts == "class" else set(names))
    assert len(names) == 7


def test_an_interrupted_embedding_resumes_where_it_stopped(
    cbm, tmp_path, images, models, monkeypatch
):
    command = ["embed", "--images", images, *models.embed, "--store"]
    cbm(*command, tmp_path / "whole")
    seen, embed = [], Backbone.embed

    def counted(self, prepared):
        seen.append(len(prepared))
        if sum(seen) > limit:
            raise KeyboardInterrupt
        return embed(self, prepared)

    monkeypatch.setattr(Backbone, "embed", counted)
    limit = 100
    cbm(*command, tmp_path / "store", status=130)
    assert not Store(tmp_path / "store").entries("features")
    seen.clear()
    cbm(*command, tmp_path / "store")
    assert sum(seen) == 150 - 64 + 1  # one blank picture measures the width
    np.testing.assert_array_equal(features_in(tmp_path / "store"), features_in(tmp_path / "whole"))


@pytest.mark.slow
def test_shards_fill_one_store_as_one_process_would(cbm, tmp_path, images, models):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    for stage, options in (("annotate", models.annotate), ("embed", models.embed)):
        command = [stage, "--images", images, *options, "--store"]
        cbm(*command, whole)
        assert "shard is done" in cbm(*command, parts, "--shard", "1/2").out
        assert "shard is done" not in cbm(*command, parts, "--shard", "0/2").out
    files = sorted(p.relative_to(whole) for p in whole.glob("*/*"))
    assert files == sorted(p.relative_to(parts) for p in parts.glob("*/*"))
    assert len(files) == 11
    assert all((whole / file).read_bytes() == (parts / file).read_bytes() for file in files)


def test_a_crop_is_the_embedding_of_its_box(cbm, tmp_path, models):
    from PIL import Image

    from cbm_jax.precompute.specs import BackboneSpec

    images, store = paint_images(tmp_path / "images", 3), tmp_path / "store"
    cbm("annotate", "--images", images, "--store", store, "--prompts=class", *models.annotate)
    cbm("embed", "--images", images, "--store", store, *models.embed)
    sources = find_sources(Store(store), ("features", "labels"), ("crops",))
    crops = Boxes.from_table(sources.crops.table("boxes"))
    assert np.bincount(crops.row).tolist() == [2] * 6
    assert set(crops.score) <= set(boxes_in(store).score)
    picture = Image.open(images / sources.store.rows["id"][crops.row[-1]].as_py())
    pixels = crops.corners[-1] * [48, 40, 48, 40]
    box = (*np.floor(pixels[:2]), *np.ceil(pixels[2:]))
    backbone = Backbone(BackboneSpec(models.embed[1]))
    expected = backbone.embed([backbone.prepare(picture.crop(box))])
    np.testing.assert_allclose(sources.crops.array("features")[-1:], expected, atol=1e-4)


def test_a_corrupt_picture_is_named_and_shifts_no_row(cbm, tmp_path, images, models):
    cbm("embed", "--images", images, "--store", tmp_path / "clean", *models.embed)
    (images / "green/007.png").write_bytes(b"not a picture")
    outcome = cbm("embed", "--images", images, "--store", tmp_path / "store", *models.embed)
    assert "007.png is not a readable image" in outcome.err
    sources = find_sources(Store(tmp_path / "store"))
    readable = np.array(sources.features.array("readable"))
    assert sources.store.rows["id"].filter(~readable).to_pylist() == ["green/007.png"]
    clean, kept = (features_in(tmp_path / name)[readable] for name in ("clean", "store"))
    np.testing.assert_allclose(kept, clean, atol=1e-5)


def test_retrained_weights_get_their_own_entry_and_must_be_chosen(cbm, tmp_path, images):
    store = tmp_path / "store"
    for seed, dtype in ((0, "float16"), (1, "float16"), (1, "bfloat16")):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        backbone = tiny_models.vision(tmp_path / "model", seed=seed)
        cbm(
            "embed",
            "--images",
            images,
            "--store",
            store,
            "--backbone",
            backbone,
            "--set",
            f"embed.dtype={dtype}",
        )
    entries = Store(store).entries("features")
    assert sorted(e.array("features").dtype.name for e in entries) == ["bfloat16", *["float16"] * 2]
    message = cbm("train", "--store", store, "--out", tmp_path / "run", status=2).err
    assert "use.features=NAME" in message
    assert all(entry.name in message for entry in entries)


def test_a_flat_list_cannot_give_class_conditional_prompts(cbm, tmp_path, images):
    (tmp_path / "flat.txt").write_text("sky\nleaf\n")
    options = ["--concepts", tmp_path / "flat.txt", "--store", tmp_path / "store"]
    assert (
        "flat list"
        in cbm("annotate", "--images", images, *options, "--prompts", "class", status=2).err
    )
