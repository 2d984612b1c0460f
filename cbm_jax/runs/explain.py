"""Explaining pictures, with the pretrained model that a run was trained on."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cbm_jax import progress
from cbm_jax.errors import CbmError, argument, some, warn
from cbm_jax.io.checksums import read_checked_json
from cbm_jax.io.files import reading_saved
from cbm_jax.io.images import IMAGE_SUFFIX, files_under, open_image
from cbm_jax.io.outputs import Output
from cbm_jax.models.base import Model, Nec
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.groups import by_concept, with_rivals
from cbm_jax.models.naming import class_position, positions
from cbm_jax.precompute.batching import batches
from cbm_jax.report.decision_figure import draw_decision
from cbm_jax.report.explanations import Decision, Flipped
from cbm_jax.runs.embedding import photo_reader
from cbm_jax.runs.reopening import Run
from cbm_jax.runs.run_folder import EVIDENCE


@dataclass(frozen=True)
class Request:
    """What is asked about each picture."""

    nec: Nec = None
    top: int = 5
    values: dict[str, bool] = field(default_factory=dict)
    flip: bool = False
    to: Any = None
    evidence: Evidence | None = None  # with it, `values` are weighed and do not overwrite

    @classmethod
    def of(
        cls,
        model: Model,
        nec: Nec,
        top: int,
        on: Sequence[str],
        off: Sequence[str],
        flip: bool,
        to: str | None,
    ) -> "Request":
        """The request with its names checked, so that a typo fails before a backbone loads."""
        names = model.all_concepts
        by_concept(dict.fromkeys([*on, *off]), model.names)  # refuses a group without its value
        on, off = (
            [names[i] for name in each for i in positions(name, names)] for each in (on, off)
        )
        if both := [name for name in on if name in off]:
            raise CbmError(
                f"{some(both)} cannot be both {argument('on')} and {argument('off')}. Drop one."
            )
        values = dict.fromkeys(on, True) | dict.fromkeys(off, False)
        with_rivals(values, model.names)  # refuses two values of one group
        label = None if to is None else model.classes[class_position(to, model.classes)]
        return cls(model.chosen_nec(nec), top, values, flip or to is not None, label)

    def as_evidence(self, run: Run) -> "Request":
        """The same request, with its corrections taken as the evidence that `correct` saved."""
        option, path = argument("as_evidence", True), run.path / EVIDENCE
        if run.model.multilabel:
            raise CbmError(
                f"With several labels an image, concepts are overwritten. Leave out {option}."
            )
        if not self.values:
            raise CbmError(
                f"{option} needs a correction. Give {argument('on')} or {argument('off')}."
            )
        if self.flip:
            raise CbmError(f"A flip is found by overwriting concepts. Leave out {option}.")
        if not run.model.heads:
            raise CbmError(
                f"A gated run is explained by opening and shutting gates. Leave out {option}."
            )
        fix = f"Run `cbm correct` on it with true labels and {argument('nec', self.nec)}"
        if not path.exists():
            raise CbmError(f"{run.path} has not learnt how far to trust corrections. {fix}.")
        is_outdated = False
        with suppress(CbmError):  # explaining needs no store
            is_outdated = run.is_outdated("corrections")
        if is_outdated:
            raise CbmError(f"The true labels of {run.path} have changed since it learnt. {fix}.")
        with reading_saved(path):
            saved = read_checked_json(run.path, EVIDENCE)
            nec, evidence = saved["nec"], Evidence.from_json(saved["evidence"])
        if nec != self.nec:
            raise CbmError(f"The trust of {run.path} was chosen for the head at NEC {nec}. {fix}.")
        return replace(self, evidence=evidence)


def picture_files(paths: Sequence[Path]) -> list[Path]:
    """The files as given, and the pictures at any depth in the folders."""
    files = []
    for path in paths:
        if not path.exists():
            raise CbmError(f"{path} does not exist. Check the path.")
        if not path.is_dir():
            files.append(path)
            continue
        found = list(files_under(path))
        if not (pictures := [file for file in found if IMAGE_SUFFIX.fullmatch(file.suffix)]):
            raise CbmError(f"{path} holds no pictures. Check the path.")
        if others := sorted(set(found) - set(pictures)):
            warn(f"Ignored in {path}, as not images: {some(file.name for file in others)}.")
        files += pictures
    return list(dict.fromkeys(files))


def explain_files(
    run: Run, files: list[Path], request: Request, checkpoint: Path | None, device: str | None
) -> list[Decision]:
    """The run's decision on each picture, with its reasons.

    `checkpoint` says where the pretrained weights are, if they have moved.
    """
    origin, decisions = run.model.provenance.origin, list[Decision]()
    reader = photo_reader(origin, checkpoint, device)

    def prepare(at: int) -> Any:
        return reader.prepare(open_image(files[at], origin.backbone.get("bits")))

    with progress.track("Explaining", len(files)) as advance:
        for batch in batches(range(len(files)), prepare, reader.batch_size, advance):
            inputs = reader.encode(list(batch.values()))
            decisions += _decide(run.model, [files[at] for at in batch], inputs, request)
    if not decisions:
        raise CbmError("None of the pictures could be read. Check that they open in a viewer.")
    return decisions


class Figures:
    """A figure of each decision. Making this raises if any could not be written.

    They are laid out in folders as the pictures are, so that two of one name do not clash.
    """

    def __init__(self, model: Model, files: list[Path], folder: Path, suffix: str) -> None:
        self._model, self._suffix = model, suffix
        whole = [Path(os.path.normpath(file.absolute())) for file in files]
        root = os.path.commonpath([file.parent for file in whole])
        self._stems = {
            f: at.relative_to(root).as_posix() for f, at in zip(files, whole, strict=True)
        }
        labels = model.classes if model.multilabel else [None]
        self._folder = folder
        Output(folder, [self._name(file, label) for file in files for label in labels])

    def draw(self, decisions: list[Decision]) -> None:
        decisions = [decision for decision in decisions if not decision.is_brief]
        names = [self._name(each.file, each.explanation.label) for each in decisions]
        backbone = self._model.provenance.origin.backbone
        frame, bits = backbone.get("frame", "whole"), backbone.get("bits")
        output = Output(self._folder, names)
        with output.replacing() as draft, progress.track("Drawing", len(names)) as advance:
            for decision, name in zip(decisions, names, strict=True):
                draw_decision(decision, open_image(decision.file, bits), frame, draft / name)
                advance(1)

    def _name(self, file: Path, label: Any) -> str:
        of_label = f".{quote(str(label), safe=' ')}" if self._model.multilabel else ""
        return f"{self._stems[file]}{of_label}.{self._suffix}"


def _decide(
    model: Model, files: list[Path], inputs: dict[str, Any], request: Request
) -> Iterator[Decision]:
    nec, values = request.nec, request.values
    weighed: dict[str, Any] = {"evidence": request.evidence} if request.evidence else {}
    explanations = model.explain(**inputs, nec=nec, top=request.top, values=values, **weighed)
    if model.multilabel:
        yield from _decide_labels(model, files, inputs, request, explanations)
        return
    if not request.flip:
        yield from map(Decision, files, explanations)
        return
    flips = model.flip(**inputs, nec=nec, to=request.to, values=values)
    for i, changes in enumerate(flips):
        label = request.to
        if changes:
            row = {name: array[[i]] for name, array in inputs.items()}
            label = model.predict(**row, nec=nec, values=values | changes).item()
        yield Decision(files[i], explanations[i], Flipped(label, changes), model.flips_are_minimal)


def _decide_labels(
    model: Model, files: list[Path], inputs: dict[str, Any], request: Request, explanations: Any
) -> Iterator[Decision]:
    """A decision for each picture and label, or for just the label `to`, each with its own flip.

    Those that are present come first, and if there is none, the nearest to its threshold.
    """
    labels = model.classes if request.to is None else [request.to]
    flips = {
        label: model.flip(**inputs, nec=request.nec, to=label, values=request.values)
        for label in (labels if request.flip else ())
    }
    for at, (file, explanation) in enumerate(zip(files, explanations, strict=True)):
        in_full = {*explanation.labels, explanation.label, request.to}
        for why in sorted(explanation.each, key=lambda why: why.label not in in_full):
            if why.label in labels:
                flipped = Flipped(why.label, flips[why.label][at]) if flips else None
                yield Decision(file, why, flipped, is_brief=why.label not in in_full)
