"""Open-vocabulary detectors, chosen by the checkpoint's architecture."""

from collections.abc import Sequence

from transformers import AutoConfig, AutoModelForZeroShotObjectDetection, AutoProcessor

from cbm_jax.errors import CbmError, argument
from cbm_jax.precompute.detectors.base import Detector
from cbm_jax.precompute.detectors.grounding_dino import GroundingDino, VlgGroundingDino
from cbm_jax.precompute.detectors.owl import OwlV2, OwlVit
from cbm_jax.precompute.loading import from_transformers, loading, pick_device
from cbm_jax.precompute.specs import DetectorInputs

_BY_MODEL_TYPE: dict[str, type[Detector]] = {
    "grounding-dino": GroundingDino,
    "owlvit": OwlVit,
    "owlv2": OwlV2,
}


def load_detector(
    name: str,
    concepts: Sequence[str],
    device: str | None = None,
    inputs: DetectorInputs = "verbatim",
) -> Detector:
    """The detector at a hub name or in a local folder, ready to look for `concepts`."""
    target = pick_device(device)
    with loading("detector", name, f"give {argument('detector')} a local folder that holds it"):
        model_type = AutoConfig.from_pretrained(name).model_type
        if model_type not in _BY_MODEL_TYPE:
            raise CbmError(
                f"{name} is a {model_type} model. "
                "The detector must be Grounding DINO, OWL-ViT or OWLv2."
            )
        if inputs == "vlg-cbm" and model_type != "grounding-dino":
            raise CbmError(f'annotate.inputs = "vlg-cbm" is for Grounding DINO, unlike {name}.')
        model, _ = from_transformers(AutoModelForZeroShotObjectDetection, name)
        processor = AutoProcessor.from_pretrained(name)
    kind = VlgGroundingDino if inputs == "vlg-cbm" else _BY_MODEL_TYPE[model_type]
    return kind(name, model.eval().to(target), processor, concepts)
