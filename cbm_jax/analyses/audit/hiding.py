"""A test that needs no labels: hiding a concept's place should lower its score the most."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from cbm_jax import progress
from cbm_jax.data.data import ConceptData
from cbm_jax.data.places import concept_parts
from cbm_jax.errors import CbmError, warn
from cbm_jax.methods.label_sources import best_boxes
from cbm_jax.metrics.leakage import bootstrap_intervals
from cbm_jax.models.model import Model

_SIDE = 0.3  # of the hidden square, as a fraction of the image
_MOST_IMAGES = {"tokens": 256, "photos": 100}
_GREY = (124, 116, 104)  # ImageNet's mean colour, which most backbones take as zero

Hidden = Literal["tokens", "photos"]


@dataclass(frozen=True, kw_only=True)
class HidingTest:
    """In each image, one concept that the model sees is hidden, and then some other place is.

    Attributes:
        hidden_in: whether a square was blanked in the `"tokens"` or in the `"photos"`.
        images: how many were tried.
        own_place_matters_more: the share of them in which hiding the concept's own place lowered
            its score more. Chance is one half.
        interval: the 95% bootstrap interval of that share.
        own_drop: the mean fall of the score, in its deviations, with its own place hidden.
        other_drop: the same with the other place hidden.
    """

    hidden_in: Hidden
    images: int
    own_place_matters_more: float
    interval: tuple[float, float]
    own_drop: float
    other_drop: float

    @property
    def passed(self) -> bool:
        return self.interval[0] > 0.5


class _Trial(NamedTuple):
    example: int
    concept: int
    own: np.ndarray  # x0, y0 of the square
    other: np.ndarray


def hiding_test(
    model: Model, data: ConceptData, hidden_in: Hidden = "tokens", seed: int = 0
) -> HidingTest | None:
    """Measure how often hiding a concept's place lowers its score more than hiding another.

    `None` if no concept has a known place, or for `"tokens"` if the model does not read them.

    The places are the model's own if it can `locate`, and else the detector's. Hiding in the
    photos is the stricter test, as a transformer's other tokens have seen the hidden place. It
    needs the photos and runs the backbone.
    """
    if hidden_in == "tokens" and not model.can_locate:
        return None
    rng = np.random.default_rng(seed)
    if not model.can_locate and data.annotations:
        is_detected = data.rows < data.annotations.labels().labelled_rows
        data = data[is_detected] if is_detected.any() else data
    data = data[np.sort(rng.permutation(len(data))[: _MOST_IMAGES[hidden_in]])]
    if len(trials := _choose_trials(model, data, rng)) < 2:
        warn("Nothing was hidden, as too few held-out images have a concept with a known place.")
        return None
    progress.stage(f"Hiding a concept in the {hidden_in} of {len(trials)} images")
    inputs = (_blanked_tokens if hidden_in == "tokens" else _painted_photos)(model, data, trials)
    scores = model.concept_scores(inputs).reshape(len(trials), 3, -1)
    whole, own, other = scores[np.arange(len(trials)), :, [trial.concept for trial in trials]].T
    wins = (np.sign(other - own) + 1) / 2
    low, high = bootstrap_intervals(wins[:, None], seed).ravel().tolist()
    return HidingTest(
        hidden_in=hidden_in,
        images=len(trials),
        own_place_matters_more=float(wins.mean()),
        interval=(low, high),
        own_drop=float((whole - own).mean()),
        other_drop=float((whole - other).mean()),
    )


def _choose_trials(model: Model, data: ConceptData, rng: np.random.Generator) -> list[_Trial]:
    """The other place is that of another part, if one is clear of the first.

    Plain background would be too easy a comparison: hiding any of the object lowers every score.
    """
    if model.can_locate:
        points, _, is_placed = model.locate(data)
    elif data.annotations and (boxes := best_boxes(data, model.concepts)):
        points = boxes.corners.reshape(len(data), -1, 2, 2).mean(axis=2, dtype=float)
        is_placed = boxes.scores > data.annotations.threshold
    else:
        return []
    corners = np.clip(points - _SIDE / 2, 0, 1 - _SIDE)
    scores = model.concept_scores(data)
    is_seen = is_placed & (scores > scores.mean(axis=0))
    parts, trials = concept_parts(model.concepts, data.concept_parts).of_concept, []
    for example in np.flatnonzero(is_seen.any(axis=1)):
        concept = rng.choice(np.flatnonzero(is_seen[example]))
        own, places = corners[example, concept], corners[example]
        is_clear = (abs(places - own).max(axis=1) >= _SIDE) & (parts != parts[concept])
        others = places[is_placed[example] & is_clear]
        other = rng.choice(others) if len(others) else (own + (1 - _SIDE) / 2) % (1 - _SIDE)
        trials.append(_Trial(int(example), concept, own, other))
    return trials


def _blanked_tokens(model: Model, data: ConceptData, trials: list[_Trial]) -> np.ndarray:
    """For each trial its tokens as they are, and with each square set to the average token."""
    tokens = data[[trial.example for trial in trials]].array("tokens")
    average, grid = tokens.mean(axis=(0, 1, 2), dtype=float), np.array(tokens.shape[2:0:-1])
    size, copies = np.maximum(np.round(_SIDE * grid), 1).astype(int), tokens.repeat(3, axis=0)
    for at, trial in enumerate(trials):
        for copy, corner in zip(copies[3 * at + 1 :], (trial.own, trial.other), strict=False):
            x, y = np.clip(np.round((corner + _SIDE / 2) * grid - size / 2), 0, grid - size).astype(
                int
            )
            copy[y : y + size[1], x : x + size[0]] = average
    return copies


def _painted_photos(model: Model, data: ConceptData, trials: list[_Trial]) -> object:
    """The model's inputs for each trial's photo as it is, and with each square painted grey."""
    if data.gallery is None:
        raise CbmError("The data was made from arrays, so it has no photos to hide a place in.")
    open_photo, photos = data.gallery.opener(), list[Image.Image]()
    for trial in trials:
        photo = open_photo(data.rows[trial.example])
        photo.thumbnail((768, 768))
        photos.append(photo)
        for corner in (trial.own, trial.other):
            box = np.round(np.r_[corner, corner + _SIDE] * np.tile(photo.size, 2)).astype(int)
            photos.append(photo.copy())
            photos[-1].paste(_GREY, tuple(box))
    return model.embed(photos)
