"""A run as one ONNX file, which is checked against the library. `docs/export.md` describes it."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from PIL import Image

from cbm_jax import progress
from cbm_jax.data.origin import Json
from cbm_jax.deploy import pixels
from cbm_jax.deploy.graph import OPSET, Graph, tensor
from cbm_jax.deploy.lowering import lower
from cbm_jax.deploy.runtime import FILE, FORMAT, VERSION, start_session
from cbm_jax.errors import CbmError
from cbm_jax.io.outputs import Output
from cbm_jax.models.model import Model, Nec
from cbm_jax.precompute.pretrained import RowModel
from cbm_jax.report.page import live
from cbm_jax.runs.claims import claimed
from cbm_jax.runs.embedding import photo_reader
from cbm_jax.runs.exports import without_paths
from cbm_jax.runs.reopening import Run

Arrays = dict[str, Any]

_CHECKED_SIZES = ((501, 334), (300, 407), (45, 31))  # wide, tall, and one that is enlarged
_GREY_LEVELS = 0.5  # by which the average pixel may differ
_BACKBONE_ERROR = 0.05  # of the features' length, as the library may multiply in bfloat16
_MODEL_ERROR = 1e-3


def export_onnx(
    run: Run,
    out: Path,
    nec: Nec = None,
    backbone: bool = True,
    checkpoint: Path | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the run's model with one of its classifiers, and return the file's path."""
    output, model = Output(out, [FILE], overwrite), run.model
    key, origin = model.classifier_key(nec), model.provenance.origin
    reader = None
    if backbone and origin.backbone["model"] is not None:
        reader = photo_reader(origin, checkpoint, "cpu")
    elif checkpoint:
        raise CbmError("--checkpoint is for a backbone, and this file will have none.")
    trials = _photo_trials(reader) if reader else _array_trials(run)
    examples = _model_inputs(model, trials[0])
    graph, page = Graph(), live.content(model, key, examples)
    compute = partial(_outputs, model, key, page["perImage"])
    progress.stage("Converting to ONNX")
    if reader:
        lower(Graph(), compute, examples, {n: n for n in examples})  # refuses before the long wait
        inputs = [tensor("image", np.uint8, [1, "height", "width", 3])]
        stages = _add_backbone(graph, model, reader)
    else:
        inputs = [tensor(name, np.float32, array.shape) for name, array in trials[0].items()]
        stages = {name: name for name in trials[0]}
    outputs = lower(graph, compute, examples, _model_inputs(model, stages))

    progress.stage("Checking the file against the library")
    seen = {f"seen.{name}": (value, trials[0][name]) for name, value in stages.items()}
    _check(graph.model(inputs, outputs | seen), trials, model, compute, reader)
    converted = graph.model(inputs, outputs)
    about = {name: json.dumps(value) for name, value in _metadata(model, key, page).items()}
    onnx.helper.set_model_props(converted, about)
    with claimed(out), output.replacing() as draft:
        onnx.save(converted, draft / FILE)
    return out / FILE


def _outputs(model: Model, key: str, per_image: list[str], arrays: Arrays) -> Arrays:
    """What the file gives for one image. NumPy arrays take the library's usual way."""
    inputs, every_class = model.inputs(arrays, key), np.arange(len(model.classes))[None]
    logits, scores = model.compute(inputs, lambda batch: batch.decide(key))
    terms = model.compute(inputs, lambda batch: batch.terms(key, every_class))
    found = {
        "probabilities": model.predict_proba(inputs),
        "logits": logits,
        "scores": scores,
        "contributions": terms.scores * terms.weights,
        "decision": model.task.decide(jnp.asarray(logits) - model.calibration(key).thresholds),
        "weights": terms.weights,
    }
    if model.familiarity:
        found["unfamiliar"] = model.unfamiliar(inputs)
    if model.has_probabilities:
        beliefs = model.compute(inputs, lambda batch: batch.concept_logits(key))
        found["concept_probabilities"] = jax.nn.sigmoid(beliefs)
    if model.can_locate and (places := model.places(inputs)):
        points, found["unplaced"] = places
        found["points"] = jnp.where(found["unplaced"][..., None] > 0, jnp.nan, points)
    replayed = live.replayed(model, key, inputs)
    return found | {f"page.{name}": replayed[name] for name in per_image}


def _metadata(model: Model, key: str, page: Json) -> Json:
    classifier, origin = model.classifiers[key], model.provenance.origin
    return {
        "format": FORMAT,
        "version": VERSION,
        "method": model.provenance.method,
        "head": key,
        "classes": model.classes,
        "concepts": model.names.concepts[classifier.columns],
        "groups": page["groups"],
        "multilabel": model.multilabel,
        "bias": np.asarray(classifier.linear.bias).tolist(),
        "residual": classifier.has_residual,
        "backbone": without_paths(origin.backbone),
        "columns": origin.columns,
        "page": page,
    }


def _model_inputs(model: Model, arrays: Arrays) -> Arrays:
    """The file calls a model's main input `features`, whatever the model calls it."""
    return {name: arrays[_in_the_file(name)] for name in model.input_shapes}


def _in_the_file(name: str) -> str:
    return name if name == "patches" else "features"


def _add_backbone(graph: Graph, model: Model, reader: RowModel) -> dict[str, str]:
    """Returns the names of the prepared `pixels`, and of what the backbone makes of them."""
    from cbm_jax.precompute.tracing import as_onnx

    black, white = (_prepared(reader, Image.new("RGB", (64, 64), c)) for c in ("black", "white"))
    origin = replace(model.provenance.origin, backbone=reader.origin)
    prepared = pixels.prepare(graph, "image", origin, black[0], white[0])
    network = as_onnx(reader.source, black, origin.patches, OPSET)
    return {"pixels": prepared, **graph.include(network, prepared)}


def _prepared(reader: RowModel, photo: Image.Image) -> np.ndarray:
    return np.stack([each.numpy() for each in jax.tree.leaves(reader.prepare(photo))])


def _photo_trials(reader: RowModel) -> list[Arrays]:
    """Made-up photos, and what the library makes of each. Their blotches show any shift."""
    rng, trials = np.random.default_rng(0), []
    for size in _CHECKED_SIZES:
        blotches = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8))
        photo = blotches.resize(size)
        image = np.array(photo)[None]
        rows = {k: np.float32(v) for k, v in reader.encode([reader.prepare(photo)]).items()}
        trials.append({"image": image, "pixels": _prepared(reader, photo), **rows})
    return trials


def _array_trials(run: Run) -> list[Arrays]:
    """Made-up inputs. If the model takes several shapes, the file takes that of its own data."""
    rng, shapes = np.random.default_rng(0), dict[str, Any](run.model.input_shapes)
    for name in [name for name, shape in shapes.items() if None in shape]:
        if run.record["store"] is None:
            raise CbmError(
                f"The file needs one shape for the {name}, and {run.path} has no store to take it "
                "from. Train the model with cbm run."
            )
        shapes[name] = run.splits.train.source(name).shape[1:]
    return [
        {_in_the_file(n): np.float32(rng.normal(size=(1, *shape))) for n, shape in shapes.items()}
        for _ in _CHECKED_SIZES
    ]


def _check(
    converted: onnx.ModelProto,
    trials: list[Arrays],
    model: Model,
    compute: Any,
    reader: RowModel | None,
) -> None:
    """Each stage is judged alone, so that the rounding of one cannot hide a fault in the next."""
    session = start_session(converted.SerializeToString(), "The converted model")
    names = [each.name for each in session.get_outputs()]
    for trial in trials:
        given = {each.name: trial[each.name] for each in session.get_inputs()}
        found = dict(zip(names, session.run(None, given), strict=True))
        seen = {name: found[f"seen.{name}"] for name in trial if name != "image"}
        for name in seen if reader else ():
            gap, wanted = seen[name] - trial[name], trial[name]
            if name == "pixels":
                _require(255 * abs(gap).mean() <= _GREY_LEVELS * np.ptp(wanted), "prepared pixels")
            else:
                _require(np.linalg.norm(gap) <= _BACKBONE_ERROR * np.linalg.norm(wanted), name)
        for name, wanted in compute(_model_inputs(model, seen)).items():
            wanted = np.asarray(wanted, float)
            allowed = _MODEL_ERROR * abs(wanted[np.isfinite(wanted)]).max(initial=1)
            _require(np.allclose(found[name], wanted, 0, allowed, equal_nan=True), name)


def _require(is_close: Any, what: str) -> None:
    if not is_close:
        raise CbmError(
            f"In ONNX, the model gives other {what} than the library does, so no file was written. "
            "Without --onnx, its arrays can still be exported."
        )
