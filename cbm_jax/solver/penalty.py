"""The elastic-net penalty: its value, its proximal map, and its optimality conditions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbm_jax.errors import CbmError


class Penalty(NamedTuple):
    """`l1·‖w‖₁ + l2/2·‖w‖²`, with each weight at least `lower`, and zero unless `allowed`.

    `lower` is 0 or −∞. The methods take NumPy and JAX arrays alike, and answer in kind.
    """

    l1: Any
    l2: Any
    lower: Any = -float("inf")
    allowed: Any = True

    def value(self, weight: Any) -> Any:
        return self.l1 * abs(weight).sum() + self.l2 / 2 * (weight * weight).sum()

    def pull(self, slope: Any) -> Any:
        """What is left of `slope` once the L1 term and the constraints have taken their part."""
        return (slope - slope.clip(-self.l1, self.l1)).clip(self.lower) * self.allowed

    def violation(self, weight: Any, gradient: Any) -> Any:
        """Each weight's distance from optimality, given the loss's `gradient`."""
        xp = weight.__array_namespace__()
        off_zero = gradient + self.l2 * weight + self.l1 * xp.sign(weight)
        return abs(xp.where(weight != 0, off_zero, self.pull(-gradient)))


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
            return (penalty.pull(weight + step) / (1 + penalty.l2)).astype(weight.dtype) - weight

        count = optax.safe_increment(state.count)
        return jax.tree.map(shrink, updates, params), optax.ScaleByScheduleState(count)

    return optax.GradientTransformation(init, update)
