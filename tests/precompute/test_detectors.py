"""The detector adapters against each model's own full forward pass."""

import re
import sys

import numpy as np
import pytest
from helpers import paint_images
from PIL import Image

from cbm_jax import CbmError

pytest.importorskip("transformers")

import huggingface_hub
import tiny_models
import torch

from cbm_jax.io.concepts import ConceptSet
from cbm_jax.io.store.images import store_images
from cbm_jax.io.store.sources import open_images
from cbm_jax.precompute.detectors import load_detector
from cbm_jax.precompute.detectors.base import Prompt
from cbm_jax.precompute.detectors.grounding_dino import GroundingDino
from cbm_jax.precompute.specs import PRESETS
from cbm_jax.precompute.stages import Precompute

CONCEPTS = ["fin", "long tail", "st. louis?", "riḍā"]


@pytest.fixture
def empty_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def detect(detector, images, prompt, floor=0.0):
    return detector.detect([detector.request(i, x, prompt) for i, x in enumerate(images)], floor)


def scores_of(boxes, concept, row=0):
    return boxes.score[(boxes.concept == concept) & (boxes.row == row)]


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    return tiny_models.grounding_dino(tmp_path_factory.mktemp("dino"))


def test_a_phrase_scores_the_geometric_mean_of_its_tokens(dino):
    detector, image = load_detector(dino, CONCEPTS, "cpu"), noise(60, 40)
    boxes = detect(detector, [image], Prompt((1, 2, 3), "eel"))
    inputs = detector.processor(image, "eel . long tail . st louis . rida .", return_tensors="pt")
    with torch.no_grad():
        p = detector.model(**inputs).logits[0].double().sigmoid().numpy()
    assert set(boxes.concept) == {1, 2, 3}
    for concept, tokens in {1: slice(5, 13), 2: slice(14, 21), 3: slice(22, 26)}.items():
        expected = p[:, tokens].prod(axis=1) ** (1 / p[:, tokens].shape[1])
        np.testing.assert_allclose(scores_of(boxes, concept), np.sort(expected)[::-1], 1e-3, 1e-8)


def test_a_long_prompt_is_split_and_never_cut(dino):
    concepts = [f"{a}{b}cdefghij" for a in "abc" for b in tiny_models.LETTERS]
    detector = load_detector(dino, concepts, "cpu")
    prompt = Prompt(tuple(range(78)), "eel")
    passages = detector.passages(prompt)
    decode = detector.processor.tokenizer.decode
    assert len(passages) == 4
    assert all(len(p.tokens) <= 256 and decode(p.tokens[1:4]) == "eel" for p in passages)
    assert [decode(p.tokens[span]) for p in passages for span in p.spans.values()] == concepts
    assert set(detect(detector, [noise(40, 40)], prompt).concept) == set(range(78))


@pytest.mark.parametrize("concept", ["a " * 300, "?"])
def test_a_concept_that_fits_no_prompt_is_refused(dino, concept):
    with pytest.raises(CbmError, match="Reword"):
        load_detector(dino, [concept], "cpu").passages(Prompt((0,)))


def test_an_images_boxes_do_not_depend_on_its_batch(dino):
    detector = load_detector(dino, CONCEPTS, "cpu")
    images = [noise(60, 40), noise(40, 60, 1), noise(60, 40, 2)]
    together = detect(detector, images, Prompt((0, 1)))
    for row, image in enumerate(images):
        alone = detect(detector, [image], Prompt((0, 1)))
        np.testing.assert_allclose(scores_of(together, 1, row), scores_of(alone, 1), 1e-3, 1e-8)


def test_vlg_cbms_inputs_are_plain_text_and_a_squashed_photo(dino):
    from torchvision import transforms

    concepts = ["An eel-like fin (long), red", "the tail", "rh-", "rh"]
    detector, image = load_detector(dino, concepts, "cpu", "vlg-cbm"), noise(90, 40)
    (passage,) = detector.passages(Prompt((0, 1, 2, 3), "A sea-eel"))
    text = "sea eel . eel like fin long red . the tail . rh- . rh ."
    assert passage.tokens == detector.processor.tokenizer(text)["input_ids"]
    square = transforms.ToTensor()(transforms.Resize((128, 128))(image))
    expected = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(square)
    np.testing.assert_allclose(detector.request(0, image, None).pixels, expected, atol=1e-5)


def test_a_new_store_gets_them_batched_by_class_and_an_older_one_keeps_its_own(
    cbm, dino, tmp_path, monkeypatch
):
    root = paint_images(tmp_path / "images", 3)
    lines = [
        f"{c}/00{i}.png,{c},{'test' if i == 2 else 'train'}"
        for i in range(3)
        for c in ("red", "blue")
    ]
    (root / "all.csv").write_text("\n".join(["path,label,split", *lines]))
    images, lists = (
        open_images(str(root / "all.csv")),
        ConceptSet(["a", "b"], {"red": ["a"], "blue": ["b"]}),
    )
    seen, score = [], GroundingDino.score
    monkeypatch.setattr(
        GroundingDino,
        "score",
        lambda own, batch: seen.append([r.row for r in batch]) or score(own, batch),
    )
    new, older = (Precompute(images, store_images(images, tmp_path / s), "cpu") for s in "ab")
    assert new.annotate(dino, lists, batch_size=2).recipe["inputs"] == "vlg-cbm"
    assert seen == [[1, 3], [0, 2]]
    verbatim = older.annotate(dino, lists, inputs="verbatim")
    assert "inputs" not in verbatim.recipe
    assert older.annotate(dino, lists) == verbatim
    assert older.annotate(dino, lists, inputs="vlg-cbm") != verbatim
    assert len(seen) == 4  # neither took the other's boxes

    (tmp_path / "lists.json").write_text('{"red": ["a"], "blue": ["b"]}')
    data = ["--images", root / "all.csv", "--concepts", tmp_path / "lists.json"]
    command = ["annotate", *data, "--store", tmp_path / "b", "--detector", dino]
    assert verbatim.name not in cbm(*command).out
    assert verbatim.name in cbm(*command, "--set", "annotate.inputs=verbatim").out


@pytest.mark.parametrize(("family", "threshold"), [("OwlViT", 0.02), ("Owlv2", 0.1)])
def test_owl_matches_the_librarys_own_post_processing(tmp_path, family, threshold):
    detector = load_detector(tiny_models.owl(tmp_path, family), ["fin", "tail", "eye"], "cpu")
    image = noise(90, 50)
    boxes = detect(detector, [image], Prompt((2, 0)))
    inputs = detector.processor(images=image, text=[["eye"]], return_tensors="pt")
    with torch.no_grad():
        (expected,) = detector.processor.post_process_grounded_object_detection(
            detector.model(**inputs), threshold=0, target_sizes=[(50, 90)]
        )
    order = expected["scores"].argsort(descending=True)
    corners = (expected["boxes"][order].numpy() / [90, 50, 90, 50]).clip(0, 1)
    assert set(boxes.concept) == {0, 2}
    np.testing.assert_allclose(scores_of(boxes, 2), expected["scores"][order], atol=1e-5)
    np.testing.assert_allclose(boxes.corners[boxes.concept == 2], corners, atol=1e-4)
    assert detector.threshold == threshold

    floor = float(np.median(boxes.score))
    assert len(detect(detector, [image], Prompt((2, 0)), floor).row) == len(boxes.row) // 2


def test_owl_names_the_concepts_that_it_cannot_read_whole(tmp_path):
    detector = load_detector(tiny_models.owl(tmp_path), ["fin", "a much longer phrase"], "cpu")
    with pytest.raises(CbmError, match="first 14 tokens of 'a much longer phrase'"):
        detect(detector, [noise(40, 40)], Prompt((0, 1)))


def test_a_model_that_cannot_be_loaded_names_the_way_out(tmp_path):
    with pytest.raises(CbmError, match=r"Cannot load the detector.*a local folder that holds it.$"):
        load_detector(str(tmp_path / "absent"), CONCEPTS, "cpu")
    with pytest.raises(CbmError, match="must be Grounding DINO"):
        load_detector(tiny_models.vision(tmp_path), CONCEPTS, "cpu")


def test_only_a_large_model_brings_the_advice_to_take_a_light_one(empty_hub_cache):
    for name, preset in PRESETS.items():
        with pytest.raises(CbmError, match="Check the name and the connection") as caught:
            load_detector(preset.detector, CONCEPTS, "cpu")  # the tests are offline
        assert ("preset=light" in str(caught.value)) == (name == "paper")


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_the_hubs_refusal_is_not_called_a_lack_of_internet(preset, empty_hub_cache, monkeypatch):
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    client = http.Client(transport=http.MockTransport(lambda request: http.Response(403)))
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY", lambda: client)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(CbmError, match=r"the hub answered 403.*HF_TOKEN") as caught:
        load_detector(preset.detector, CONCEPTS, "cpu")
    assert not re.search("internet|connection|light", str(caught.value))
