"""Several methods on the same data, over several seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cbm_jax.analyses.evaluation import held_out_data
from cbm_jax.analyses.sweep import plan_sweep, summarise
from cbm_jax.analyses.trials import (
    PointResult,
    ResultFolder,
    Row,
    has_heads,
    label,
    result_of,
    run_points,
    spread,
)
from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.data.origin import Origin
from cbm_jax.methods.experiment import Experiment
from cbm_jax.metrics.anec import average
from cbm_jax.models.base import Model


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. Accuracies are fractions, and `None` where a NEC was not reached.

    Attributes:
        summary: a row for each method, with its `name` and the mean of each test figure over the
            seeds, such as `anec_5` or `accuracy_low`, and their deviations (`anec_5_std`, …).
            With several labels an image, they are `auroc_5`, `average_precision_5` and so on.
        runs: a row for each method and seed.
    """

    summary: list[Row]
    runs: list[Row]

    def __add__(self, other: "Comparison") -> "Comparison":
        return Comparison(summary=self.summary + other.summary, runs=self.runs + other.runs)

    def beside(self, published: Mapping[str, float]) -> "Comparison":
        """With a paper's figures, given in percent, as the columns `published_anec_5` and so on."""
        columns = {f"published_{key}": value / 100 for key, value in published.items()}
        return Comparison(summary=[row | columns for row in self.summary], runs=self.runs)


def compare_seeds(
    name: str,
    experiment: Experiment,
    grid: Mapping[str, Sequence[Any]],
    splits: Splits,
    seeds: Sequence[int],
    folder: ResultFolder | None,
) -> Comparison:
    """Train one method with each seed. Of a `grid`, the values best on validation are tested."""
    splits.require_test()
    experiment = experiment.model_copy(update={"train": experiment.train.resolved(splits.train)})
    points = plan_sweep(experiment, {**grid, "seed": seeds}, folds=None)
    # Without vmap a seed's figures are those of `fit` with that seed, to the bit.
    results = run_points(points, splits, False, folder)
    chosen = summarise(points, results).best if len(points) > len(seeds) else {}
    by_seed = {
        point.values["seed"]: result
        for point, result in zip(points, results, strict=True)
        if chosen.items() <= point.values.items()
    }
    inputs = next(need for need in experiment.train.needs if need in splits.train.origins)
    return _tabulate(name, experiment, splits.train.origins[inputs], by_seed, label(chosen))


def compare_fitted(name: str, model: Model, data: ConceptData | Splits) -> Comparison:
    """Test a model that is trained already."""
    experiment, result = Experiment.of(model), result_of(model, None, held_out_data(model, data))
    return _tabulate(name, experiment, model.provenance.origin, {experiment.seed: result})


def _tabulate(
    name: str,
    experiment: Experiment,
    origin: Origin,
    by_seed: dict[int, PointResult],
    chosen: str = "",
) -> Comparison:
    figures = {seed: _figures(result, experiment.head.nec) for seed, result in by_seed.items()}
    which = {"name": name, "method": experiment.method}
    about = {
        "features": origin.backbone["model"] or "imported",
        "variant": ", ".join(next(iter(by_seed.values()))["variant"]),
        "chosen": chosen,
    }
    return Comparison(
        summary=[which | about | spread(list(figures.values()))],
        runs=[which | {"seed": seed} | row for seed, row in figures.items()],
    )


def _figures(result: PointResult, targets: list[int]) -> Row:
    row: Row = {"concepts": result["concepts"]}
    measure = result.get("measure", "accuracy")
    by_nec = "anec" if measure == "accuracy" else measure
    if has_heads(result):
        anec = {int(key): value for key, value in result["test"].items() if key.isdecimal()}
        row |= {f"{by_nec}_{nec}": anec.get(nec) for nec in targets}
        row[f"{by_nec}_avg"] = average(anec, targets)
    for key, value in result["test"].items():
        if not key.isdecimal():
            row[f"{measure}_{key}" if key in result["classifiers"] else key] = value
    return row | {k: v for k, v in result.get("faithfulness", {}).items() if v is not None}
