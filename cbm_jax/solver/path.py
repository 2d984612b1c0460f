"""The regularisation path: of the elastic net, and of the dense ridge penalty for linear probes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
import scipy  # loads `optimize` on first use

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.data.table import Table
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import ClassWeight, checked_lambdas
from cbm_jax.solver.problem import Problem, as_on_an_accelerator
from cbm_jax.solver.solution import Params, Solution
from cbm_jax.solver.training_set import Options, TrainingSet
from cbm_jax.solver.xla_passes import ShardedRows, loss_and_gradient

LONGEST_STRIDE = 0.5  # the smallest ratio of one λ to the last that keeps a warm start warm
_LEAST_L1 = 0.1 / 2**15  # λ × l1_ratio at the end of the path in VLG-CBM's code

_RIDGE_TOL = 0.1
_RIDGE_MAX_ITER = 1000
_MOST_HALVINGS = 30
_SUFFICIENT_FALL = 1e-4  # Armijo's share of the fall that the gradient promises

_Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # its value and its gradient
_LBFGS = optax.scale_by_lbfgs()
_lbfgs_direction = jax.jit(_LBFGS.update, donate_argnums=1)


def elastic_net_path(
    X: Any,
    y: Any,
    lambdas: Iterable[float] | None = None,
    l1_ratio: float = 0.99,
    tol: float = 1e-2,
    *,
    max_iter: int = 1000,
    nonnegative: bool = False,
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
    multilabel: bool = False,
    penalty_factor: Any = None,
    grouped: bool = False,
    concepts: Sequence[str] | None = None,
) -> list[Head]:
    """Solve the elastic net on `X`, as given, at each λ.

    Minimises the mean cross-entropy of `X @ W.T + b` plus
    `λ·(l1_ratio·‖W‖₁ + (1 − l1_ratio)/2·‖W‖²)`.

    Args:
        X: examples × concepts. A JAX array stays on its device, and a memory map that is too large
            for the device is streamed.
        y: a label for each row: strings or whole numbers.
        lambdas: by default 50 values, even in log, from λ_max (where all weights are zero) down
            to λ_max / 500.
        l1_ratio: the L1 term's share of the penalty, above 0 and at most 1.
        tol: the bound on each head's `kkt`.
        max_iter: the most steps at one λ. A head that runs out of them warns.
        nonnegative: keep every weight at or above zero.
        sample_weight: a weight for each row, in the mean of the cross-entropy.
        class_weight: `"balanced"`, or a factor on those weights for each label. With
            `multilabel`, it weighs each label's positive rows against its negative ones.
        multilabel: `y` is rows × labels, from 0 to 1, and each label gets a sigmoid of its own.
            A label's loss is its mean over the rows where it is known: not NaN, and not −1.
        penalty_factor: multiplies the penalty of each concept, or of each class and concept. 0
            forces a weight in, and infinity keeps it out. A mapping names the concepts whose
            factor is not 1. Unlike glmnet's, the factors are not rescaled.
        grouped: in the L1 term, take the norm of each concept's weights over the classes, so that
            all classes use the same few concepts.
        concepts: names for the columns of `X`. By default those of a DataFrame.

    Returns:
        A head for each λ, in the order given.

    Examples:
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(200, 6))
        >>> path = cbm.elastic_net_path(X, X[:, :3].argmax(axis=1), [0.5, 0.1])
        >>> [head.nec for head in path]
        [0.0, 1.0]
    """
    given = None if lambdas is None else checked_lambdas(lambdas)
    options = Options(
        l1_ratio=l1_ratio,
        tol=tol,
        max_iter=max_iter,
        nonnegative=nonnegative,
        sample_weight=sample_weight,
        class_weight=class_weight,
        multilabel=multilabel,
        penalty_factor=penalty_factor,
        grouped=grouped,
        concepts=concepts,
    )
    problem = Problem.of(X, y, options)
    values = paper_lambdas(problem) if given is None else given
    require_memory(
        len(set(values)) * problem.null.params.weight.nbytes,
        f"A path of {len(values):,} heads",
        "Ask for fewer lambdas.",
    )
    solutions = descend(problem, sorted(set(values), reverse=True))
    heads = {solution.lam: problem.head(solution) for solution in solutions}
    return [heads[lam] for lam in values]


def paper_lambdas(problem: Problem) -> list[float]:
    return np.geomspace(problem.lam_max, problem.lam_max / 500, 50).tolist()


def least_lambda(problem: Problem) -> float:
    """Where a path that goes on must end: 3e-6 on standardised columns, and in proportion to X."""
    return _LEAST_L1 * float(problem.moments.std.max()) / problem.options.l1_ratio


def descend(
    problem: Problem, lambdas: Iterable[float], start: Solution | None = None
) -> Iterator[Solution]:
    """Solutions at falling `lambdas`, each started from the last, with rough ones in wide gaps."""
    solution = start or problem.null
    for lam in lambdas:
        while lam < LONGEST_STRIDE * (last := min(solution.lam, problem.lam_max)):
            solution = problem.solve(solution, LONGEST_STRIDE * last, rough=True)
        yield (solution := problem.solve(solution, lam))


def ridge_path(
    table: Table, y: np.ndarray, lambdas: Iterable[float], **target: Any
) -> Iterator[Head]:
    """A head at each λ in turn, by warm-started L-BFGS. The columns should be standardised.

    `target` names the kind of target, as `multilabel` or `own_loss` of `Options` do.
    """
    data = TrainingSet.of(table, y, Options(**target))
    rows, classes = ShardedRows(data), data.classes

    def unpack(flat: np.ndarray) -> Params:
        matrix = flat.reshape(len(classes), -1).astype(table.dtype)
        return Params(matrix[:, :-1], matrix[:, -1])

    def objective(flat: np.ndarray, lam: float) -> tuple[float, np.ndarray]:
        params = unpack(flat)
        loss, gradient = rows.total(loss_and_gradient, params)
        slope = np.column_stack([gradient.weight + lam * params.weight, gradient.bias])
        return float(loss) + lam / 2 * np.square(params.weight, dtype=float).sum(), slope.ravel()

    flat = np.zeros(len(classes) * (table.width + 1))
    minimise = _lbfgs_by_optax if as_on_an_accelerator() else _lbfgs_by_scipy
    for lam in lambdas:
        flat, slope, steps = minimise(partial(objective, lam=lam), flat, _RIDGE_TOL * lam)
        kkt = float(abs(slope).max() / lam)
        weight, bias = unpack(flat)
        yield Head(
            weight=weight,
            bias=(bias - weight @ data.mean).astype(bias.dtype),  # the rows are centred
            classes=classes,
            lam=lam,
            l1_ratio=0.0,
            kkt=kkt,
            converged=kkt <= _RIDGE_TOL,
            steps=steps,
            source_nec=float(table.width),
            **target,
        )


def _lbfgs_by_scipy(objective: _Objective, start: np.ndarray, goal: float) -> tuple[Any, Any, int]:
    """The point where no gradient is above `goal`, that gradient, and the number of steps."""
    options = {"gtol": goal, "ftol": 0, "maxiter": _RIDGE_MAX_ITER}
    found = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    return found.x, found.jac, found.nit


def _lbfgs_by_optax(objective: _Objective, start: np.ndarray, goal: float) -> tuple[Any, Any, int]:
    """The same with the past steps on the devices, as SciPy's work on them would outlast a pass.

    The host searches along each line, since the objective may stream its rows.
    """
    flat, (value, slope) = start.astype(jax.dtypes.canonicalize_dtype(float)), objective(start)
    state, steps = devices.replicate(_LBFGS.init(flat)), 0
    while abs(slope).max() > goal and steps < _RIDGE_MAX_ITER:
        uphill, state = _lbfgs_direction(slope.astype(flat.dtype), state, flat)
        change = -np.asarray(uphill)
        for _ in range(_MOST_HALVINGS):
            new_value, new_slope = objective(flat + change)
            # A convex function that is still falling has fallen, even if rounding hides it.
            if new_slope @ change < 0 or new_value < value + _SUFFICIENT_FALL * (slope @ change):
                break
            change /= 2
        else:
            break
        flat, value, slope, steps = flat + change, new_value, new_slope, steps + 1
    return flat, slope, steps
