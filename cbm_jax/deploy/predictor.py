"""From an exported file's outputs to the answers that the server gives."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from cbm_jax.data.origin import Json
from cbm_jax.deploy.runtime import FILE, FORMAT, VERSION, start_session
from cbm_jax.errors import CbmError, some
from cbm_jax.io import checksums
from cbm_jax.reasons import ranked_reasons
from cbm_jax.report.page.album import thumbnail

Label = str | bool | int | float
Outputs = dict[str, np.ndarray]
_PICTURE_SIDE = 640


class Term(BaseModel):
    """One concept's part in a logit. A group of concepts is one term."""

    text: str = Field(description='The concept in words, as "NOT red wings" if it is absent.')
    concept: str
    contribution: float
    score: float
    weight: float
    probability: float | None = Field(description="That the photo shows the concept.")
    point: tuple[float, float] | None = Field(description="Where, as fractions of the photo.")


class Why(BaseModel):
    """The reasons' contributions, `remainder`, `bias` and `residual` add up to `logit`."""

    label: Label
    probability: float
    logit: float
    reasons: list[Term]
    remainder: float
    bias: float
    residual: float = Field(description="What passes through no concept's score.")


class Answer(Why):
    """The decision. With several labels, it explains the likeliest of those that are present."""

    labels: list[Label] = Field(description="The predicted class, or every label that is present.")
    probabilities: dict[str, float]
    unfamiliar: bool | None = Field(description="If true, the decision should not be trusted.")


class Predictor:
    """An exported file that takes photos."""

    def __init__(self, path: Path) -> None:
        file = path / FILE if path.is_dir() else path
        remedy = "Write one with: cbm export RUN --onnx --out FOLDER"
        if not file.is_file():
            raise CbmError(f"There is no file {file}. {remedy}")
        checksums.check(file.parent, file.name)
        self._session = start_session(file, str(file))
        held = self._session.get_modelmeta().custom_metadata_map
        if held.get("format") != json.dumps(FORMAT):
            raise CbmError(f"{file} is not an export of cbm-jax. {remedy}")
        if json.loads(held["version"]) > VERSION:
            raise CbmError(f"{file} is from a later release of cbm-jax. Upgrade to serve it.")
        if self._session.get_inputs()[0].name != "image":
            raise CbmError(f"{file} takes features, and no photo. Run it with ONNX Runtime itself.")
        self.about: Json = {key: json.loads(text) for key, text in held.items()}
        self.name = file.resolve().parent.name if file.name == FILE else file.stem

    def run(self, photo: Image.Image) -> Outputs:
        """Every output, without its first axis."""
        found = self._session.run(None, {"image": np.asarray(photo)[None]})
        return {o.name: a[0] for o, a in zip(self._session.get_outputs(), found, strict=True)}

    def position(self, label: str) -> int:
        names = [str(each) for each in self.about["classes"]]
        if label not in names:
            raise CbmError(f"The model has no class {label!r}. It has {some(names)}.")
        return names.index(label)

    def answer(self, found: Outputs, top: int, explained: int | None = None) -> Answer:
        """Why it is the predicted class, or else the class at the position `explained`."""
        classes, probabilities = self.about["classes"], found["probabilities"]
        predicted = self._predicted(found)
        if explained is None:
            explained = max(predicted or range(len(classes)), key=probabilities.__getitem__)
        return Answer(
            **dict(self._why(found, explained, top)),
            labels=[classes[at] for at in predicted],
            probabilities=dict(zip(map(str, classes), probabilities.tolist(), strict=True)),
            unfamiliar=bool(found["unfamiliar"]) if "unfamiliar" in found else None,
        )

    def for_page(self, found: Outputs, photo: Image.Image) -> Json:
        """What `served.js` needs to decide on this photo, as `page_content` would give it."""
        page, places = self.about["page"], None
        if "points" in found:
            causes = found["unplaced"][:, None]
            places = np.where(causes, -causes, np.round(100 * found["points"])).ravel().tolist()
        head: Json = {"predicted": [self._predicted(found)]}
        if not page["perImage"]:  # a family that the scripts do not know
            head["recorded"] = [self._recorded(found)]
        picture = thumbnail(photo, _PICTURE_SIDE)._asdict()
        if page["grid"]:
            from cbm_jax.data.places import patch_corners  # which loads PyArrow

            frame = self.about["backbone"].get("frame", "whole")
            picture["frame"] = patch_corners(picture["size"], 1, frame)[0].tolist()
        return {
            "arrays": {name: found[f"page.{name}"].ravel().tolist() for name in page["perImage"]},
            "head": head,
            "picture": picture,
            "places": places,
            "unfamiliar": bool(found.get("unfamiliar")),
        }

    def _predicted(self, found: Outputs) -> list[int]:
        decision = found["decision"]
        return np.flatnonzero(decision).tolist() if self.about["multilabel"] else [int(decision)]

    def _why(self, found: Outputs, at: int, top: int) -> Why:
        concepts, bias = self.about["concepts"], self.about["bias"][at]
        contributions, weights = found["contributions"][at].astype(float), found["weights"][at]
        # A gated model's scores depend on the class, and the output has the predicted one's.
        own = found["scores"].astype(float)
        scores = np.divide(contributions, weights, own, where=weights != 0)
        beliefs = found.get("concept_probabilities", np.full(len(concepts), np.nan))
        groups = [(each["name"], each["members"], each["values"]) for each in self.about["groups"]]
        terms = scores, weights, contributions
        reasons, rest = ranked_reasons(concepts, groups, *terms, beliefs, top)

        def point(concept: str) -> Any:
            is_placed = "points" in found and not found["unplaced"][concepts.index(concept)]
            return found["points"][concepts.index(concept)].tolist() if is_placed else None

        logit = float(found["logits"][at])
        return Why(
            label=self.about["classes"][at],
            probability=float(found["probabilities"][at]),
            logit=logit,
            reasons=[Term(**asdict(r), text=r.text, point=point(r.concept)) for r in reasons],
            remainder=rest,
            bias=bias,
            residual=logit - bias - contributions.sum() if self.about["residual"] else 0,
        )

    def _recorded(self, found: Outputs) -> Json:
        """A decision with no switches, as `replay.recorded` gives it."""
        order = np.argsort(-found["probabilities"], kind="stable")[:5].tolist()
        names, whys = self.about["page"]["concepts"]["names"], []
        for at in order:
            why = self._why(found, at, 5)
            terms = [dict(term) | {"concept": names.index(term.concept)} for term in why.reasons]
            own = why.model_dump(exclude={"reasons"})
            whys.append(own | {"label": at, "terms": terms, "unlisted": why.remainder})
        ranking = [{"label": why["label"], "probability": why["probability"]} for why in whys]
        return {"ranking": ranking, "explanations": whys}
