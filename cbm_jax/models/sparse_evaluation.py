"""The test figures of a model with sparse heads."""

import numpy as np

from cbm_jax.data.table import Table
from cbm_jax.metrics.anec import average, default_nec
from cbm_jax.models.base import Model
from cbm_jax.models.multilabel import MultilabelEvaluation, label_figures
from cbm_jax.models.results import HeadsEvaluation
from cbm_jax.models.sparse_parts import decision_figures


def evaluate_heads(model: Model, scores: Table, y: np.ndarray) -> HeadsEvaluation:
    """From the model's concept `scores` of some images, and their `encoded_labels`."""
    heads, classifiers = model.heads, model.classifiers
    nec = default_nec(heads)
    if model.multilabel:
        found, of_labels = label_figures(scores, y, classifiers, str(nec), model.classes)
    else:
        linear = {key: classifier.linear for key, classifier in classifiers.items()}
        found, of_labels = decision_figures(scores, y, linear, linear[str(nec)]), {}
    anec = {target: found.accuracy[str(target)] for target in heads}
    targets = model.provenance.settings.get("head", {}).get("nec", list(heads))
    return (MultilabelEvaluation if model.multilabel else HeadsEvaluation)(
        **of_labels,
        method=model.provenance.method,
        accuracy=anec[nec],
        images={"test": len(y)},
        nec=nec,
        anec=anec,
        anec_avg=average(anec, targets),
        unreached=[target for target in targets if target not in anec],
        variant=sorted({name for head in heads.values() for name in head.variant}),
        heads={target: head.evidence() for target, head in heads.items()},
        accuracy_dense=found.accuracy.get("dense"),
        top5_changed=found.top5_changed,
        not_reasons=found.not_reasons,
        ncc=found.ncc,
        concept_count=len(model.concepts),
    )
