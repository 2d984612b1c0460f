"""Training or testing each method of a comparison, and collecting its figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from cbm_jax.analyses.corrections.orders import ORDERS
from cbm_jax.analyses.evaluation import held_out_data, known_to
from cbm_jax.analyses.sweep import plan_sweep, summarise
from cbm_jax.analyses.trials import (
    ModelKeeper,
    PointResult,
    ResultFolder,
    Row,
    has_heads,
    label,
    result_of,
    run_points,
    spread,
    trial_name,
    with_corrections,
)
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Origin
from cbm_jax.data.splits import Splits
from cbm_jax.errors import some
from cbm_jax.methods.fitting import Experiment
from cbm_jax.metrics.anec import average
from cbm_jax.models.model import Model
from cbm_jax.tasks import ONE_CLASS, Task

WAYS = {"overwriting": "overwriting scores", "as_evidence": "as evidence"}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. Accuracies are fractions, and `None` where a NEC was not reached.

    Attributes:
        summary: a row for each method, with its `name` and the mean of each test figure over the
            seeds, such as `anec_5` or `accuracy_low`, and their deviations (`anec_5_std`, …).
            With several labels an image, they are `auroc_5`, `average_precision_5` and so on.
        runs: a row for each method and seed. If its model was kept, `model` is its folder in `out`.
        corrections: the curves of `correct`, for each model that true labels judge. A row is one
            point: the `accuracy` of a `name` and `seed`, with so many `corrected`, in some `order`,
            and `taken` by `"overwriting"` or `"as_evidence"`.
    """

    summary: list[Row]
    runs: list[Row]
    corrections: list[Row] = field(default_factory=list, repr=False)
    task: Task = field(default=ONE_CLASS, repr=False)

    def __add__(self, other: "Comparison") -> "Comparison":
        return replace(
            other,
            summary=self.summary + other.summary,
            runs=self.runs + other.runs,
            corrections=self.corrections + other.corrections,
        )

    def beside(self, published: Mapping[str, float]) -> "Comparison":
        """With a paper's figures, given in percent, as the columns `published_anec_5` and so on."""
        columns = {f"published_{key}": value / 100 for key, value in published.items()}
        return replace(self, summary=[row | columns for row in self.summary])


def compare_seeds(
    name: str,
    experiment: Experiment,
    grid: Mapping[str, Sequence[Any]],
    splits: Splits,
    seeds: Sequence[int],
    folder: ResultFolder | None,
    keeper: ModelKeeper | None,
) -> Comparison:
    """Train one method with each seed. Of a `grid`, the values best on validation are tested."""
    splits.require_test()
    experiment = experiment.model_copy(update={"train": experiment.train.resolved(splits.train)})
    points = plan_sweep(experiment, {**grid, "seed": seeds}, folds=None)
    # Without vmap a seed's figures are those of `fit` with that seed, to the bit.
    results = run_points(points, splits, False, folder, keeper, corrects=True)
    chosen = summarise(points, results).best if len(points) > len(seeds) else {}
    best = [i for i, point in enumerate(points) if chosen.items() <= point.values.items()]
    by_seed = {points[i].values["seed"]: results[i] for i in best}
    inputs = next(need for need in experiment.train.needs if need in splits.train.origins)
    origin, task = splits.train.origins[inputs], splits.train.task
    found = _tabulate(name, experiment, origin, task, by_seed, label(chosen))
    if keeper:
        for row, i in zip(found.runs, best, strict=True):
            row["model"] = keeper.holding(points[i], trial_name(folder, points[i]))
    return found


def compare_fitted(models: Mapping[str, Model], data: ConceptData | Splits) -> Comparison:
    """Test models that are trained already, on the classes that they all have."""
    whole = data.require_test() if isinstance(data, Splits) else data
    known = [name for model in models.values() for name in model.classes]
    shared = [name for name in known if all(name in model.classes for model in models.values())]
    test, added = whole, [name for name in whole.classes if name in known and name not in shared]
    if added:
        test = known_to(whole, [name for name in whole.classes if name not in added])
    found = Comparison(summary=[], runs=[])
    for name, model in models.items():
        experiment, own = Experiment.of(model), held_out_data(model, test)
        by_seed = {experiment.seed: with_corrections(result_of(model, None, own), model, own)}
        row = _tabulate(name, experiment, model.provenance.origin, model.task, by_seed)
        if added:
            row.summary[0]["tested_without"] = some(added)
        found += row
    return found


def _tabulate(
    name: str,
    experiment: Experiment,
    origin: Origin,
    task: Task,
    by_seed: dict[int, PointResult],
    chosen: str = "",
) -> Comparison:
    figures = {
        seed: _figures(result, task, experiment.head.nec) for seed, result in by_seed.items()
    }
    which = {"name": name, "method": experiment.method}
    first = next(iter(by_seed.values()))
    about = {
        "levels": "" if has_heads(first) else ", ".join(first["classifiers"]),
        "features": origin.backbone["model"] or "imported",
        "variant": ", ".join(first["variant"]),
        "chosen": chosen,
    }
    return Comparison(
        summary=[which | about | spread(list(figures.values()))],
        runs=[which | {"seed": seed} | row for seed, row in figures.items()],
        corrections=[
            {"name": name, "seed": seed} | point
            for seed, result in by_seed.items()
            for point in _curve_points(result)
        ],
        task=task,
    )


def _curve_points(result: PointResult) -> Iterator[Row]:
    curves: Any = result.get("corrections", {})
    for way, order in product([way for way in WAYS if way in curves], ORDERS):
        about = {"nec": curves["nec"], "counted": curves["counted"], "taken": way, "order": order}
        for count, accuracy in zip(curves["corrected"], curves[way][order], strict=True):
            yield about | {"corrected": count, "accuracy": accuracy}


def _figures(result: PointResult, task: Task, targets: list[int]) -> Row:
    row: Row = {"concepts": result["concepts"]}
    measure, by_nec = task.score, task.score_by_nec
    if has_heads(result):
        anec = {int(key): value for key, value in result["test"].items() if key.isdecimal()}
        shown = targets if anec.keys() & set(targets) else sorted({*targets, *anec})
        row |= {f"{by_nec}_{nec}": anec.get(nec) for nec in shown}
        row[f"{by_nec}_avg"] = average(anec, targets)
    for key, value in result["test"].items():
        if not key.isdecimal():
            row[f"{measure}_{key}" if key in result["classifiers"] else key] = value
    return row | {k: v for k, v in result.get("faithfulness", {}).items() if v is not None}
