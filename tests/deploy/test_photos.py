"""From a photo to its reasons in one ONNX file, with tiny pretrained models."""

import re
from contextlib import chdir

import numpy as np
import pytest
from helpers import ROOT, paint_images, python
from PIL import Image

import cbm_jax
from cbm_jax.cli import main
from cbm_jax.data.origin import Origin
from cbm_jax.models.gated.inference import Inference
from cbm_jax.models.names import Names
from cbm_jax.nn.discovery import DiscoveryNetwork
from cbm_jax.precompute import pretrained
from cbm_jax.precompute.specs import BackboneSpec, TokenShape

onnxruntime = pytest.importorskip("onnxruntime")
transformers = pytest.importorskip("transformers")

import tiny_encoders  # noqa: E402
import tiny_models  # noqa: E402

from cbm_jax.deploy import pixels  # noqa: E402
from cbm_jax.deploy.graph import Graph, tensor  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::cbm_jax.CbmWarning")]


def export(model, folder):
    model.save(folder / "run")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(folder / "run"), "--onnx", f"--out={folder / 'exported'}"])
    return folder / "exported"


def blotches(size, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(20, 20, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx")


@pytest.fixture(scope="module")
def photos(folder):
    return sorted(paint_images(folder / "photos", 20).rglob("*.png"))


@pytest.fixture(scope="module")
def located(folder, photos):
    """A located model, whose export is in `folder`."""
    spec = BackboneSpec(tiny_models.vision(folder / "backbone"))
    backbone = pretrained.load_token_backbone(spec, TokenShape())
    tokens = backbone.embed([backbone.prepare(Image.open(photo)) for photo in photos])
    names = ["blue sky", "green sky", "red sky", "blue sea", "green moss", "red brick"]
    data = cbm_jax.ConceptData(
        labels=[photo.parent.name for photo in photos],
        tokens=tokens,
        concepts=names,
        concept_labels=[[photo.parent.name in name for name in names] for photo in photos],
    )
    model = cbm_jax.fit(data, "located-cbm", nec=2, epochs=20, learning_rate=0.01, ridge=1.0)
    # The four cells differ too little for a peak, unless the maps are sharpened.
    layer = model.arrays.layer
    layer.queries.set_value(np.float32(np.random.default_rng(0).normal(0, 30, layer.queries.shape)))
    model = model.with_provenance(origin=Origin("tokens", backbone.origin | {"tokens": {}}))
    export(model, folder)
    return model


def test_the_manuals_ten_lines_need_only_the_file(located, folder, photos):
    (lines,) = re.findall(r"```python3\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    assert len(lines.splitlines()) <= 10
    Image.open(photos[25]).resize((130, 75)).save(folder / "photo.jpg")
    absent = "import sys; sys.modules.update(dict.fromkeys(['cbm_jax', 'jax', 'torch', 'onnx']))\n"
    with chdir(folder):
        decision, *reasons = python("-c", absent + lines).splitlines()
    (why,) = located.explain(located.embed(folder / "photo.jpg"))
    label, probability = decision.rstrip("%").split()
    assert (label, float(probability)) == (why.label, pytest.approx(100 * why.probability, abs=0.2))
    assert why.reasons[0].concept in reasons[0]
    assert float(reasons[0].split()[0]) == pytest.approx(why.reasons[0].contribution, abs=0.02)
    held = (folder / "exported/model.onnx").read_bytes()
    assert not [path for path in (folder, ROOT, "site-packages") if str(path).encode() in held]


def test_a_gated_model_cuts_its_own_patches(tmp_path):
    rng = np.random.default_rng(0)

    def noise(*shape):
        return np.float32(rng.normal(size=shape))

    blocks = {
        level: {"centre": noise(16) / 5, "scale": np.array(2, np.float32), "texts": noise(k, 16)}
        | {"classifier": {"weight": noise(3, k), "bias": noise(3)}}
        | {"gate": {"weight": noise(k, 16), "bias": noise(k)}}
        for level, k in {"high": 3, "low": 5}.items()
    }
    network = DiscoveryNetwork.from_arrays(blocks, "max", "active", np.float32(noise(3, 5) > 0))
    encoder = pretrained.load_encoder(BackboneSpec(tiny_encoders.clip(tmp_path / "clip")))
    model = cbm_jax.GatedModel(network, Inference("draws"), Names([*"xyzabcde"], [*"xyz"]), 9)
    origin = Origin("embeddings", encoder.origin, {"grid": 3, "mode": "crops"})
    model, photo = model.with_provenance(origin=origin), blotches((211, 96))
    session = onnxruntime.InferenceSession(export(model, tmp_path) / "model.onnx")
    (logits,) = session.run(["logits"], {"image": np.array(photo)[None]})
    np.testing.assert_allclose(logits, model.logits(model.embed(photo)), rtol=0.02, atol=0.02)


def of_transformers(name, **settings):
    processor = getattr(transformers, name)(**settings)
    return processor.to_dict(), lambda photo: processor(images=photo)["pixel_values"][0]


def of_timm(**settings):
    settings = {"input_size": (3, 48, 48), "crop_pct": 0.875, **settings}
    return settings, pytest.importorskip("timm.data").create_transform(**settings)


def of_open_clip(**settings):
    return settings, pytest.importorskip("open_clip").image_transform(48, False, **settings)


@pytest.mark.parametrize(
    "library",
    [
        lambda: of_transformers("BitImageProcessor", size={"shortest_edge": 55}, crop_size=48),
        lambda: of_transformers("ViTImageProcessor", size={"height": 48, "width": 32}),
        lambda: of_transformers("ConvNextImageProcessor", size={"shortest_edge": 48}),
        lambda: of_timm(interpolation="bilinear"),
        lambda: of_timm(interpolation="bicubic", crop_mode="squash"),
        lambda: of_open_clip(interpolation="bicubic", resize_mode="shortest"),
        lambda: of_open_clip(interpolation="bilinear", resize_mode="squash"),
    ],
)
def test_photos_are_prepared_as_each_library_prepares_them(library):
    settings, transform = library()
    black, white = (np.asarray(transform(Image.new("RGB", (9, 9), c))) for c in ("black", "white"))
    origin, graph = Origin(backbone={"preprocessing": settings}), Graph()
    outputs = {"pixels": (pixels.prepare(graph, "image", origin, black, white), black[None])}
    converted = graph.model([tensor("image", np.uint8, [1, "h", "w", 3])], outputs)
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    for size in [(1, 1), (48, 48), (48, 51), (20, 33), (640, 427), (333, 500), (900, 60)]:
        (found,) = session.run(None, {"image": np.array(photo := blotches(size))[None]})
        grey_levels = 255 * abs(found[0] - np.asarray(transform(photo))) / (white - black)
        assert grey_levels.mean() < 0.3, size
