"""How a model was made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cbm_jax.data.origin import Json, Origin
from cbm_jax.solver.history import CoefficientPath


@dataclass(frozen=True, eq=False, kw_only=True)
class Provenance:
    """What a model remembers of its training. It is saved with the model.

    Attributes:
        settings: the method, the seed and the `train` and `head` settings, as in a config file.
        training: how it went, such as the best epoch, the validation loss of every epoch and the
            concepts that were dropped.
        origin: which inputs the model takes, and the pretrained model that computes them.
        detector: the pretrained model that labelled the concepts, if one did.
        banned: the concepts that were removed after training.
        versions: of the libraries that trained it.
        path: the solutions that the search for sparse heads passed. They are for drawing.
        given: what `fit` was given that is code, such as a `layer` of your own. It is not saved.
    """

    settings: Json = field(default_factory=dict)
    training: Json = field(default_factory=dict, repr=False)
    origin: Origin = field(default_factory=Origin)
    detector: Json | None = None
    banned: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict, repr=False)
    path: CoefficientPath | None = field(default=None, repr=False, compare=False)
    given: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def method(self) -> str:
        return self.settings.get("method", "unknown")

    @property
    def label_threshold(self) -> float | None:
        """The score above which a concept counted as present, if training was on concept labels."""
        return self.training.get("threshold")

    @property
    def label_source(self) -> str | None:
        """A value of `train.labels`, or `"given"` for labels that the user brought."""
        if self.label_threshold is None:
            return None
        is_detected = bool(self.detector and self.detector.get("model"))
        return self.training.get("labels") or ("detector" if is_detected else "given")
