"""One ONNX file from a photo to its reasons, and its server, with tiny pretrained models."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager

import httpx
import numpy as np
import psutil
import pytest
from browsing import PATIENCE, number
from helpers import ROOT, paint_images, python, start_python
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
onnx = pytest.importorskip("onnx")
pytest.importorskip("fastapi")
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


def blotches(size=(211, 96), seed=0):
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


@pytest.fixture(scope="module")
def gated(folder):
    """A model that reads nine crops, whose export is in `folder / "gated"`."""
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
    encoder = pretrained.load_encoder(BackboneSpec(tiny_encoders.clip(folder / "clip")))
    model = cbm_jax.GatedModel(network, Inference("draws"), Names([*"xyzabcde"], [*"xyz"]), 9)
    origin = Origin("embeddings", encoder.origin, {"grid": 3, "mode": "crops"})
    export(model := model.with_provenance(origin=origin), folder / "gated")
    return model


def test_a_gated_model_cuts_its_own_patches(gated, folder):
    session, photo = onnxruntime.InferenceSession(folder / "gated/exported/model.onnx"), blotches()
    (logits,) = session.run(["logits"], {"image": np.array(photo)[None]})
    np.testing.assert_allclose(logits, gated.logits(gated.embed(photo)), rtol=0.02, atol=0.02)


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


@contextmanager
def served(path, *options):
    """The address and the process of `cbm serve`, where JAX and PyTorch cannot be imported."""
    program = "import sys; sys.modules.update(dict.fromkeys(['jax', 'torch', 'onnx']))\n"
    program += "from cbm_jax.cli import main; main()"
    process = start_python("-c", program, "serve", path, "--port=0", *options)
    try:
        address = re.search(r"http://127\.0\.0\.1:\d+/", line := process.stderr.readline())
        assert address, line + process.stderr.read()
        yield address[0], psutil.Process(process.pid)
    finally:
        process.terminate()
        complaints = process.communicate()[1]
    assert not complaints


def as_file(picture, kind="PNG"):
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_eight_clients_each_get_their_own_answer_among_bad_uploads(located, folder, photos):
    chosen = [Image.open(p).resize((200 + 30 * at, 300)) for at, p in enumerate(photos[::8])]
    expected, good = located.explain(located.embed(chosen)), [as_file(each) for each in chosen]
    assert len({round(why.logit, 1) for why in expected}) > 4
    bad = [
        (b"", 415, "not a readable image"),
        (b"no picture", 415, "not a readable image"),
        (good[0][:2000], 415, "truncated"),
        (as_file(chosen[0], "EPS"), 415, "does not read EPS"),
        (as_file(Image.new("1", (2000, 1000))), 413, "2,000 × 1,000 pixels"),
        (bytes(1_000_001), 413, "larger than 1 MB"),
        ([bytes(600_000)] * 2, 413, "larger than 1 MB"),  # in chunks, with no length declared
    ]

    def client(at):
        why = expected[at]
        with httpx.Client(base_url=address, timeout=PATIENCE, trust_env=False, verify=tls) as http:
            for body, status, message in bad[at % 2 :: 2]:
                refusal = http.post("explain", content=body)
                assert (refusal.status_code, message in refusal.json()["detail"]) == (status, True)
                answer = http.post("explain", content=good[at]).json()
                assert (answer["labels"], answer["unfamiliar"]) == ([why.label], why.unfamiliar)
                assert answer["logit"] == pytest.approx(why.logit, abs=0.02)
                first, reason = answer["reasons"][0], why.reasons[0]
                assert first["text"] == reason.text
                assert first["point"] == (reason.point and pytest.approx(reason.point, abs=0.02))
            other = http.post("explain?label=red&top=1", content=good[at]).json()
            assert (other["label"], other["labels"]) == ("red", [why.label])
            assert len(other["reasons"]) == 1
            assert http.post("explain?label=pink", content=good[at]).status_code == 422
            assert "not a form" in http.post("explain", files={"image": good[at]}).text

    tls = httpx.create_ssl_context()  # unused, but slow for each client to make
    limits, memory = ("--max-megabytes=1", "--max-megapixels=1"), []
    with served(folder / "exported", *limits) as (address, server), ThreadPoolExecutor(8) as pool:
        for _ in range(3):
            list(pool.map(client, range(8)))
            memory.append(server.memory_info().rss)
    assert memory[-1] - memory[0] < 15e6  # two rounds decode over 20 MB, and upload as much


def test_what_cannot_be_served_is_refused(located, folder, cbm, tmp_path):
    assert "cbm export RUN --onnx" in cbm("serve", folder / "run", "--port=0", status=2).err
    (tmp_path / "model.onnx").write_text("no model")
    assert "cannot be run" in cbm("serve", tmp_path, "--port=0", status=2).err


DROP = """([kind, bytes]) => {
  const held = new DataTransfer();
  held.items.add(new File([new Uint8Array(bytes)], `${kind}.png`));
  const drop = new DragEvent(kind, { dataTransfer: held });
  dispatchEvent(kind === "drop" ? drop : new ClipboardEvent(kind, { clipboardData: held }));
}"""


@pytest.mark.parametrize("family", ["located", "gated", "unknown to the scripts"])
def test_the_page_shows_the_librarys_decision(browser, folder, photos, request, tmp_path, family):
    model = request.getfixturevalue("gated" if family == "gated" else "located")
    file = folder / ("gated" if family == "gated" else "") / "exported/model.onnx"
    if is_unknown := family not in ("located", "gated"):
        converted = onnx.load(file)
        (about,) = (each for each in converted.metadata_props if each.key == "page")
        about.value = json.dumps(json.loads(about.value) | {"scored": None, "perImage": []})
        onnx.save(converted, file := tmp_path / "other.onnx")
    page, trouble = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("request", lambda r: r.url.startswith((address, "data:")) or trouble.append(r.url))

    def assert_shows(**question):
        (why,) = model.explain(inputs, **question)
        assert page.text_content("#prediction") == why.label
        total = page.text_content("#reasons .total .value")
        assert number(total) == pytest.approx(why.logit, rel=0.02, abs=0.03)
        return why

    with served(file) as (address, _):
        page.goto(address)
        page.set_input_files("#drop input", {"name": "a.png", "mimeType": "", "buffer": b"text"})
        page.wait_for_selector("#notice :text('not a readable image')")
        for kind, photo in {"drop": photos[0], "paste": photos[-1]}.items():
            page.evaluate(DROP, [kind, list(photo.read_bytes())])
            page.wait_for_function("() => !document.querySelector('#notice p')")
            assert (trouble, page.text_content("#image-name")) == ([], f"{kind}.png")
            inputs = model.embed(photo)
            why = assert_shows()
        placed = [r for r in why.reasons if r.place and r.point and abs(r.contribution) >= 0.005]
        assert page.locator(".points circle").count() == len(placed)
        assert placed or family == "gated"
        if not is_unknown:
            page.click("[data-key=versus]")
            assert_shows(versus="runner-up")
            page.click("[data-key=winner]")
            page.locator("#reasons .segmented button").first.click()
            page.evaluate("document.querySelector('[data-key=winner]')?.click()")
            assert assert_shows(values={why.reasons[0].concept: False}).logit != why.logit
        if family == "located":
            page.click("text=its JSON endpoint")
            page.wait_for_selector(".opblock :text('/explain')")
    page.close()
    assert trouble == []
