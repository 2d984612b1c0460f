"""Dense logistic regression with an L2 penalty, for the linear probe."""

from collections.abc import Iterable, Iterator

import numpy as np
import scipy.optimize

from cbm_jax.data.table import Table
from cbm_jax.solver.head import Head
from cbm_jax.solver.host.design import Design
from cbm_jax.solver.host.xla import loss_and_gradient
from cbm_jax.solver.inputs import Options, training_set
from cbm_jax.solver.solution import Params

_TOL = 0.1
_MAX_ITER = 1000


def ridge_path(
    table: Table, y: np.ndarray, lambdas: Iterable[float], multilabel: bool = False
) -> Iterator[Head]:
    """A head at each λ in turn, by warm-started L-BFGS. The columns should be standardised."""
    data = training_set(table, y, Options(multilabel=multilabel))
    design, classes = Design(data), data.classes

    def unpack(flat: np.ndarray) -> Params:
        matrix = flat.reshape(len(classes), -1).astype(table.dtype)
        return Params(matrix[:, :-1], matrix[:, -1])

    def objective(flat: np.ndarray, lam: float) -> tuple[float, np.ndarray]:
        params = unpack(flat)
        loss, gradient = design.total(loss_and_gradient, params)
        slope = np.column_stack([gradient.weight + lam * params.weight, gradient.bias])
        return float(loss) + lam / 2 * np.square(params.weight, dtype=float).sum(), slope.ravel()

    flat = np.zeros(len(classes) * (table.width + 1))
    for lam in lambdas:
        options = {"gtol": _TOL * lam, "ftol": 0, "maxiter": _MAX_ITER}
        result = scipy.optimize.minimize(
            objective, flat, args=(lam,), jac=True, method="L-BFGS-B", options=options
        )
        flat, kkt = result.x, float(abs(result.jac).max() / lam)
        weight, bias = unpack(flat)
        yield Head(
            weight=weight,
            bias=(bias - weight @ data.mean).astype(bias.dtype),  # the design is centred
            classes=classes,
            lam=lam,
            l1_ratio=0.0,
            kkt=kkt,
            converged=kkt <= _TOL,
            steps=result.nit,
            source_nec=float(table.width),
            multilabel=multilabel,
        )
