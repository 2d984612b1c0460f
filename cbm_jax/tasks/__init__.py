"""What a model is asked to decide, and how its decisions are stated and measured."""

from cbm_jax.tasks.one_class import OneClass
from cbm_jax.tasks.several_labels import SeveralLabels
from cbm_jax.tasks.task import Calibration, Task

ONE_CLASS, SEVERAL_LABELS = OneClass(), SeveralLabels()

__all__ = ["ONE_CLASS", "SEVERAL_LABELS", "Calibration", "Task", "task_of"]


def task_of(multilabel: bool) -> Task:
    """The task that the argument `multilabel`, or the same key in a saved file, stands for."""
    return SEVERAL_LABELS if multilabel else ONE_CLASS
