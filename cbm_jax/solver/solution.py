"""Points of the problem, and how far from optimal they are.

Inside the solver X is centred, which changes only the bias. `Criterion` reads the optimality
conditions of the problem as it was given from the gradient of the centred one.
"""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from cbm_jax.data.table import Moments
from cbm_jax.solver.arrays import AnyArray, namespace
from cbm_jax.solver.penalty import Penalty

# X is well scaled if its largest deviation is at least 1 / this, and no mean is this many of them.
_ORDINARY_SCALE = 4


class Params(NamedTuple):
    """Weights (classes × concepts) and biases, or a gradient in them."""

    weight: AnyArray
    bias: AnyArray

    def logits(self, x: AnyArray) -> AnyArray:
        """Classes × rows, from concepts × rows."""
        return self.weight @ x + self.bias[:, None]


class Purpose(NamedTuple):
    """What a gradient is for: choosing a working set under this penalty, or certifying too."""

    penalty: Penalty
    certify: bool


class Point(NamedTuple):
    """Parameters with their loss and dense gradient, from which any λ can be judged or started."""

    params: Params
    loss: AnyArray
    gradient: Params
    only_for: Purpose | None = None  # if it is exact no further than this purpose needs

    @property
    def is_estimate(self) -> bool:
        """Whether the loss and all of the gradient are good only for choosing a working set."""
        return self.only_for is not None and not self.only_for.certify

    def certifies(self, penalty: Penalty) -> bool:
        """Whether the violation that this gradient shows is the true one."""
        return self.only_for is None or (self.only_for.certify and self.only_for.penalty is penalty)


class Criterion(NamedTuple):
    """The measure by which steps stop.

    For well-scaled X it is the certificate. Otherwise the certificate asks far more of the bias
    than of the weights, since the bias's gradient is divided by a λ that shrinks with X, and enters
    each weight's gradient times its column's mean. Steps then stop by the certificate of a rescaled
    X, so that they are as many as for any other, and the bias alone is finished afterwards.
    """

    offset: AnyArray  # of each column
    bias_scale: AnyArray
    is_certificate: AnyArray

    @classmethod
    def certificate(cls, mean: AnyArray) -> Self:
        return cls(mean, mean.dtype.type(1), np.True_)

    @classmethod
    def for_steps(cls, moments: Moments) -> Self:
        xp, scale = namespace(moments), moments.std.max()
        centred = abs(moments.mean).max() <= _ORDINARY_SCALE * scale
        ordinary = centred & (scale * _ORDINARY_SCALE >= 1)
        return cls(moments.mean * ordinary, xp.where(ordinary, 1, scale), ordinary)

    def violation(self, params: Params, gradient: Params, penalty: Penalty) -> AnyArray:
        """The largest violation of the optimality conditions."""
        slope = gradient.weight + gradient.bias[:, None] * self.offset
        of_weights = penalty.violation(params.weight, slope).max()
        return namespace(slope).maximum(of_weights, self.bias_scale * abs(gradient.bias).max())


class Summary(NamedTuple):
    """The scalars by which the host steers."""

    violation: AnyArray
    nonzeros: AnyArray
    widest: AnyArray  # the most non-zeros in one class
    logit_size: AnyArray  # about the largest sum of a logit's terms, which sets its rounding error

    @classmethod
    def of(cls, point: Point, penalty: Penalty, moments: Moments) -> Self:
        weight, bias = point.params
        counts = (weight != 0).sum(axis=1)
        terms = (abs(weight) * (abs(moments.mean) + moments.std)).sum(axis=1)
        violation = Criterion.for_steps(moments).violation(point.params, point.gradient, penalty)
        return cls(violation, counts.sum(), counts.max(), (terms + abs(bias)).max())


class Solution(NamedTuple):
    """A point at one λ. Its arrays are wherever the rounds keep them."""

    params: Params
    point: Point | Purpose | None  # if it was not kept, what to evaluate it again for
    summary: Summary
    lam: float
    kkt: float = np.inf
    steps: int = 0
    finished_bias: np.ndarray | None = None  # for X as given, where `params.bias` is too coarse

    @property
    def nonzeros(self) -> int:
        return int(self.summary.nonzeros)


class Safeguards(NamedTuple):
    """Which shortcuts have proved unsafe on a problem. It only ever grows along a path."""

    effort: int = 1  # multiplies the rows that the curvature is estimated from
    all_rows: bool = False  # whether steps may no longer see just a sample of them


class Schedule(NamedTuple):
    """The most steps in each round at one λ."""

    rough: tuple[int, ...]  # when only the number of non-zeros is wanted
    rough_kkt: float  # at which the steps of such a round may stop early
    first: int  # short, because a new λ moves the support and the curvature
    later: int


class RoundResult(NamedTuple):
    """Of one round."""

    point: Point
    summary: Summary
    steps: int
    damping: float
    carried: Any  # for the next round at the same λ


class Rounds(Protocol):
    """A way to run rounds: steps on one working set and one curvature, then a dense pass."""

    schedule: Schedule
    safeguards: Safeguards

    def evaluate(self, params: Params, purpose: Purpose | None = None) -> Point:
        """One pass over all rows, in full precision wherever a given `purpose` needs it."""

    def derivatives_in_float64(self, params: Params, second: bool) -> tuple[Params, np.ndarray]:
        """On the centred rows, the loss's gradient and, if `second`, its Hessian in the biases."""

    def summarise(self, point: Point, penalty: Penalty, known: Summary) -> Summary:
        """`known` under another penalty. Its violation is infinite if finding it is not free."""

    def run(
        self, start: Point, known: Summary, purpose: Purpose, goal: float, most: int, carried: Any
    ) -> RoundResult:
        """Up to `most` steps; fewer if no violation on the working set is above `goal`."""

    def keep(self, array: AnyArray) -> AnyArray:
        """`array`, in the place where rounds use it."""

    def reweighted(self, data: Any) -> Self:
        """For the same `TrainingSet` with other weights, sharing its rows and compiled code."""
