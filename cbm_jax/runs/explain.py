"""Explaining pictures, with the pretrained model that a run was trained on."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax

from cbm_jax import progress
from cbm_jax.analyses.corrections.evidence import fit_evidence
from cbm_jax.errors import CbmError, argument, some, warn
from cbm_jax.io.checksums import read_checked_json
from cbm_jax.io.files import reading_saved
from cbm_jax.io.images import IMAGE_SUFFIX, files_under, open_image
from cbm_jax.io.outputs import Output
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.explaining import Explainer
from cbm_jax.models.interventions import by_concept
from cbm_jax.models.model import Model, Nec
from cbm_jax.models.names import class_position
from cbm_jax.precompute.batching import batches
from cbm_jax.report.decision_figure import draw_decision
from cbm_jax.report.explanations import Decision, Flipped, flip_sentence
from cbm_jax.runs.embedding import as_inputs, photo_reader
from cbm_jax.runs.reopening import Run
from cbm_jax.runs.run_folder import EVIDENCE


@dataclass(frozen=True)
class Question:
    """What is asked about each picture."""

    nec: Nec = None
    top: int = 5
    values: dict[str, bool] = field(default_factory=dict)
    flip: bool = False
    to: Any = None
    versus: Any = None
    evidence: Evidence | None = None  # with it, `values` are weighed and do not overwrite

    def checked(self, model: Model, on: Sequence[str], off: Sequence[str]) -> "Question":
        """With the model's own names, so that a typo fails before a backbone loads."""
        present, absent = (by_concept(dict.fromkeys(names), model.names) for names in (on, off))
        if both := [name for name in present if name in absent]:
            raise CbmError(
                f"{some(both)} cannot be both {argument('on')} and {argument('off')}. Drop one."
            )
        values = dict.fromkeys(present, True) | dict.fromkeys(absent, False)
        Explainer.of(model, model.classifier_key(self.nec), self.top, values, None, self.versus)
        to = None if self.to is None else model.classes[class_position(self.to, model.classes)]
        flip = self.flip or to is not None
        return replace(self, nec=model.chosen_nec(self.nec), values=values, flip=flip, to=to)

    def with_evidence(self, run: Run, as_evidence: bool | None) -> "Question":
        """With its corrections taken as evidence. By default they are, if the run allows it."""
        if as_evidence is False:
            return self
        try:
            return replace(self, evidence=self._evidence(run))
        except CbmError as error:
            if as_evidence:
                raise
            if self.values and not self.flip:
                progress.say(f"The corrections overwrite the model's scores. {error}")
            return self

    def _evidence(self, run: Run) -> Evidence:
        """What `correct` saved, if that still holds; and else what the store's labels give."""
        option, path = argument("as_evidence", True), run.path / EVIDENCE
        if not self.values:
            raise CbmError(
                f"{option} needs a correction. Give {argument('on')} or {argument('off')}."
            )
        if self.flip:
            raise CbmError(f"A flip is found by overwriting concepts. Leave out {option}.")
        run.model.task.require_one_class("Taking corrections as evidence")
        is_current = path.exists()
        with suppress(CbmError):  # explaining needs no store
            is_current &= not run.is_outdated("corrections")
        with reading_saved(path):
            saved = read_checked_json(run.path, EVIDENCE) if is_current else None
            if saved and saved["nec"] == self.nec:
                return Evidence.from_json(saved["evidence"])
        return fit_evidence(run.model, run.splits_with(truth=run.truth), self.nec)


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
    run: Run, files: list[Path], question: Question, checkpoint: Path | None, device: str | None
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
            inputs = as_inputs(reader.encode(list(batch.values())))
            decisions += _decide(run.model, [files[at] for at in batch], inputs, question)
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
        labels = model.task.subjects(model.classes)
        self._folder = folder
        Output(folder, [self._name(file, label) for file in files for label in labels])

    def draw(self, decisions: list[Decision]) -> None:
        decisions = [decision for decision in decisions if not decision.is_brief]
        names = [self._name(each.file, each.explanation.subject) for each in decisions]
        backbone = self._model.provenance.origin.backbone
        frame, bits = backbone.get("frame", "whole"), backbone.get("bits")
        output = Output(self._folder, names)
        with output.replacing() as draft, progress.track("Drawing", len(names)) as advance:
            for decision, name in zip(decisions, names, strict=True):
                image = open_image(decision.file, bits)
                notes = [flip_sentence(decision)] if decision.flipped else []
                draw_decision(decision.explanation, image, frame, draft / name, notes)
                advance(1)

    def _name(self, file: Path, label: Any) -> str:
        of_label = "" if label is None else f".{quote(str(label), safe=' ')}"
        return f"{self._stems[file]}{of_label}.{self._suffix}"


def _decide(model: Model, files: list[Path], inputs: Any, asked: Question) -> Iterator[Decision]:
    """Each picture's decision; or with several labels, one for each. Each has its own flip."""
    options = {"values": asked.values, "evidence": asked.evidence, "versus": asked.versus}
    explanations = model.explain(inputs, nec=asked.nec, top=asked.top, **options)
    for at, (file, explanation) in enumerate(zip(files, explanations, strict=True)):
        image = jax.tree.map(lambda array, at=at: array[[at]], inputs)
        for why, is_in_full in explanation.itemised(asked.to):
            flipped = _flipped(model, image, why.subject, asked) if asked.flip else None
            yield Decision(file, why, flipped, model.flips_are_minimal, not is_in_full)


def _flipped(model: Model, image: Any, subject: Any, asked: Question) -> Flipped:
    label = asked.to if subject is None else subject
    (changes,) = model.flip(image, nec=asked.nec, to=label, values=asked.values)
    if changes and label is None:
        label = model.predict(image, nec=asked.nec, values=asked.values | changes).item()
    return Flipped(label, changes)
