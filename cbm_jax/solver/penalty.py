"""The elastic-net penalty: its value, its proximal map, and its optimality conditions.

Weights are classes × concepts, or classes × slots. The methods take NumPy and JAX arrays alike.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from cbm_jax.errors import CbmError
from cbm_jax.solver.arrays import AnyArray, namespace

_GROUP_ITERATIONS = 6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Penalty:
    """The sum over the weights of `factor·(l1·|w| + l2/2·w²)`.

    Each weight is at least `lower`, which is 0 or −∞, and is zero unless `allowed`. `factor` and
    `allowed` broadcast against the weights.
    """

    l1: AnyArray
    l2: AnyArray
    lower: AnyArray = -float("inf")
    factor: AnyArray = 1.0
    allowed: AnyArray = True

    def value(self, weight: AnyArray) -> AnyArray:
        size = self.size(weight)
        return (self.factor * size * (self.l1 + self.l2 / 2 * size)).sum()

    def size(self, weight: AnyArray) -> AnyArray:
        """What the L1 term measures."""
        return abs(weight)

    def pull(self, gradient: AnyArray) -> AnyArray:
        """How hard the loss pulls on a weight at zero. Beyond `l1·factor`, the weight leaves."""
        return self.size(self._feasible(-gradient))

    def minimise(self, slope: AnyArray, diagonal: AnyArray) -> AnyArray:
        """The weights that minimise `diagonal/2·w² − slope·w` plus the penalty."""
        xp, slope, l1 = namespace(slope), self._feasible(slope), self.l1 * self.factor
        return (slope - xp.clip(slope, -l1, l1)) / (diagonal + self.l2 * self.factor)

    def violation(self, weight: AnyArray, gradient: AnyArray) -> AnyArray:
        """Each weight's distance from optimality, given the loss's `gradient`."""
        xp = namespace(weight, gradient)
        off_zero = gradient + self.factor * (self.l2 * weight + self.l1 * xp.sign(weight))
        at_zero = xp.maximum(self.pull(gradient) - self.l1 * self.factor, 0)
        return xp.where(weight != 0, abs(off_zero), at_zero)

    def _feasible(self, direction: AnyArray) -> AnyArray:
        """`direction`, less what the constraints forbid to a weight at zero."""
        return namespace(direction).maximum(direction, self.lower) * self.allowed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupPenalty(Penalty):
    """With the Euclidean norm of a concept's weights over the classes in place of `|w|`.

    A concept is then used by all classes or by none. `factor` is the same for every class.
    """

    def value(self, weight: AnyArray) -> AnyArray:
        return super().value(weight) / len(weight)

    def size(self, weight: AnyArray) -> AnyArray:
        xp = namespace(weight)
        return xp.broadcast_to(xp.sqrt((weight * weight).sum(axis=0)), weight.shape)

    def minimise(self, slope: AnyArray, diagonal: AnyArray) -> AnyArray:
        # The answer is slope·r / (stiffness·r + l1), where r is its own norm. Newton's method finds
        # r from below, in one step if the stiffness is the same for every class.
        xp, slope, l1 = namespace(slope), self._feasible(slope), self.l1 * self.factor
        stiffness = diagonal + self.l2 * self.factor
        active = self.size(slope) > l1
        slope, l1 = xp.where(active, slope, 1), xp.where(active, l1, 0)
        norm = (self.size(slope) - l1) / stiffness.max(axis=0)
        for _ in range(_GROUP_ITERATIONS):
            divisor = stiffness * norm + l1
            shares = (slope / divisor) ** 2
            total = shares.sum(axis=0)
            norm += (xp.sqrt(total) - 1) * total / (shares * stiffness / divisor).sum(axis=0)
        return xp.where(active, slope * norm / (stiffness * norm + l1), 0)

    def violation(self, weight: AnyArray, gradient: AnyArray) -> AnyArray:
        xp, norm = namespace(weight, gradient), self.size(weight)
        direction = weight / xp.where(norm > 0, norm, 1)
        slope = gradient + self.factor * (self.l2 * weight + self.l1 * direction)
        off_zero = self.size(xp.where(weight != 0, slope, self._feasible(-slope)))
        at_zero = xp.maximum(self.pull(gradient) - self.l1 * self.factor, 0)
        return xp.where(norm > 0, off_zero, at_zero)


def elastic_net_prox(
    learning_rate: optax.ScalarOrSchedule, lam: float, l1_ratio: float = 0.99
) -> optax.GradientTransformation:
    """The proximal step of `lam·(l1_ratio·‖w‖₁ + (1 − l1_ratio)/2·‖w‖²)`, for any optax chain.

    Changes the updates so that `optax.apply_updates` lands on the proximal point, with exact
    zeros. After plain SGD at the same rate, this is proximal gradient descent::

        optax.chain(optax.sgd(rate), elastic_net_prox(rate, lam))

    It must come last in the chain, because rescaling its updates loses the zeros. It penalises
    every leaf: spare the biases with `optax.masked`.
    """
    # A traced value, as under `optax.inject_hyperparams`, cannot be checked.
    if isinstance(lam, int | float) and not lam >= 0:
        raise CbmError(f"lam must be at least 0, but is {lam}.")
    if isinstance(l1_ratio, int | float) and not 0 <= l1_ratio <= 1:
        raise CbmError(f"l1_ratio must be from 0 to 1, but is {l1_ratio}.")

    def init(params: optax.Params) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(count=jnp.zeros([], jnp.int32))

    def update(
        updates: optax.Updates,
        state: optax.ScaleByScheduleState,
        params: optax.Params | None = None,
    ) -> tuple[optax.Updates, optax.ScaleByScheduleState]:
        if params is None:
            raise CbmError("elastic_net_prox needs the parameters: update(grads, state, params).")
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        penalty = Penalty(rate * lam * l1_ratio, rate * lam * (1 - l1_ratio))

        def shrink(step: jax.Array, weight: jax.Array) -> jax.Array:
            return penalty.minimise(weight + step, 1).astype(weight.dtype) - weight

        count = optax.safe_increment(state.count)
        return jax.tree.map(shrink, updates, params), optax.ScaleByScheduleState(count)

    return optax.GradientTransformation(init, update)
