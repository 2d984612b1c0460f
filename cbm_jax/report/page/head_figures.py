"""For every head, the test figures that `metrics.json` holds for the default head alone."""

from collections import defaultdict

import numpy as np
from scipy.special import expit

from cbm_jax.analyses.faithfulness import true_values
from cbm_jax.data.origin import Json
from cbm_jax.metrics.classification import TOP, Tally, macro_auroc, top_accuracy
from cbm_jax.metrics.decisions import keep_largest, negated_reasons
from cbm_jax.metrics.faithfulness import Share, true_evidence
from cbm_jax.metrics.multilabel import LabelScores
from cbm_jax.metrics.ranking import listed
from cbm_jax.models.base import Classifier
from cbm_jax.models.sparse_parts import decide
from cbm_jax.report.survey import Survey

_OF_A_LABEL = ("positives", "auroc", "average_precision", "precision", "recall", "f1")


def head_figures(survey: Survey) -> dict[str, Json]:
    """By head, its figures under the keys of `metrics.json`, from one pass over the test images.

    A scan gives a gated model's similarities and not what its gates let through. So its levels
    get only the figures of their logits, and the main one keeps the run's `true_evidence`.
    """
    model, test = survey.model, survey.test
    ungated = {k: _SparseRows(h) for k, h in survey.classifiers.items() if h.gate_draws is None}
    truth = true_values(model, test)
    groups = [] if truth is None else [members for _, members, _ in model.group_layout]
    likelihoods = model.concept_evidence(test).to_array() if groups else np.empty((len(test), 0))
    logits: dict[str, list[np.ndarray]] = {key: [] for key in survey.classifiers}
    shares: dict[str, dict[str, Share]] = {key: defaultdict(Share) for key in survey.classifiers}
    for at, by_head, scores, _ in model.scan(test):
        for key, batch in by_head.items():
            logits[key].append(batch)
        for key, head in ungated.items():
            found = head.reason_shares(scores, by_head[key])
            if truth is not None:
                contributions = head.contributions(scores, by_head[key])
                _pool_groups(contributions, groups, likelihoods[at])
                found["true_evidence"] = true_evidence(scores > 0, contributions, truth[at])
            for name, share in found.items():
                shares[key][name] = shares[key][name].plus(share)
    measured = survey.metrics.get("faithfulness", {}).get("true_evidence")
    return {
        key: {"true_evidence": measured if key == survey.main else None}
        | {name: share.value for name, share in shares[key].items()}
        | _task_figures(survey, head, np.concatenate(logits.pop(key)))
        for key, head in survey.classifiers.items()
    }


class _SparseRows:
    """A head with each class's few non-zero weights gathered, to sort its terms quickly."""

    def __init__(self, head: Classifier) -> None:
        self._weight, self._thresholds = head.linear.weight, head.thresholds
        self._shortened = head.linear._replace(weight=keep_largest(self._weight))
        widest = np.count_nonzero(self._weight, axis=1).max()
        self._used = np.argsort(self._weight == 0, axis=1, kind="stable")[:, :widest]

    def reason_shares(self, scores: np.ndarray, logits: np.ndarray) -> dict[str, Share]:
        """The decisions that hang on small weights, and the reasons that are absences."""
        decided = decide(logits, self._thresholds)
        changed = decide(self._shortened(scores), self._thresholds) != decided
        images, labels = (
            decided.nonzero() if decided.ndim == 2 else (np.arange(len(logits)), decided)
        )
        used = self._used[labels]
        negated = negated_reasons(
            scores[images[:, None], used], self._weight[labels[:, None], used]
        )
        return {"top5_changed": Share(changed.sum(), changed.size), "not_reasons": Share(*negated)}

    def contributions(self, scores: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Images × concepts: the terms of the class that `explain` explains."""
        margins = logits if self._thresholds is None else logits - self._thresholds
        return scores * self._weight[margins.argmax(axis=1)]


def _pool_groups(
    contributions: np.ndarray, groups: list[list[int]], likelihoods: np.ndarray
) -> None:
    """Gives all of a group's contribution to its likeliest value, as an explanation does."""
    for members in groups:
        is_likeliest = np.eye(len(members))[likelihoods[:, members].argmax(axis=1)]
        contributions[:, members] = is_likeliest * contributions[:, members].sum(axis=1)[:, None]


def _task_figures(survey: Survey, head: Classifier, logits: np.ndarray) -> Json:
    y, classes = survey.test.encoded_labels, survey.model.classes
    if head.thresholds is not None:
        found = LabelScores.of(logits, y, head.thresholds)
        columns: Json = {name: listed(getattr(found, name)) for name in _OF_A_LABEL}
        columns |= {"label": classes, "threshold": expit(head.thresholds.astype(float))}
        rows = zip(*columns.values(), strict=True)
        return found.means() | {"labels": [dict(zip(columns, row, strict=True)) for row in rows]}
    tally = Tally.of(y, logits.argmax(axis=1), len(classes))
    return {
        "balanced_accuracy": tally.balanced_accuracy,
        "macro_f1": tally.macro_f1,
        "top5_accuracy": top_accuracy(logits, y) if len(classes) > TOP else None,
        "auroc": macro_auroc(logits, y),
    }
