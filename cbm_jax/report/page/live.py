"""The data of the decision view for one photo that is yet to come, as an ONNX file holds it."""

from typing import Any

import jax
import numpy as np

from cbm_jax.data.origin import Json
from cbm_jax.methods.labelled import RARE
from cbm_jax.models.model import Model
from cbm_jax.models.records import UNPLACED
from cbm_jax.report.page import replay
from cbm_jax.report.page.content import model_content
from cbm_jax.tasks.explanation import UNFAMILIAR


def content(model: Model, key: str, example: dict[str, Any]) -> Json:
    """Like `page_content`. `perImage` names the arrays of the replay that each photo brings.

    `example` is the model's inputs for any one image.
    """
    twice = {name: np.concatenate([array, array]) for name, array in example.items()}
    of_one, of_two = (replayed(model, key, arrays) for arrays in (example, twice))
    keys, origin = _keys(model, key), model.provenance.origin
    positives = model.provenance.training.get("by_concept", {}).get("train_positives")
    return {
        **model_content(model),
        "metrics": {},
        "concepts": {
            "names": model.names.concepts,
            "measures": [{"key": "train_positives", "values": positives}],
        },
        "main": key,
        "heads": [replay.classifier(model, each, is_whole=True) for each in keys],
        **replay.encoded(model.replay(example, keys)),
        "perImage": [name for name in of_one if np.shape(of_one[name]) != np.shape(of_two[name])],
        "grid": origin.patches and origin.patches["grid"],
        "unfamiliar": {"text": UNFAMILIAR},
        "places": {"percents": "", "causes": UNPLACED} if model.can_locate else None,
        "rare": RARE,
    }


def replayed(model: Model, key: str, inputs: Any) -> dict[str, Any]:
    """The leaves of `Model.replay`, by their dotted paths."""
    leaves = jax.tree.leaves_with_path(model.replay(inputs, _keys(model, key)))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _keys(model: Model, key: str) -> list[str]:
    """The classifier `key`, after any that it builds on."""
    needed = set(model.classifiers[key].inputs)
    return [*(k for k, each in model.classifiers.items() if set(each.inputs) < needed), key]
