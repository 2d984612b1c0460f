"""The few concepts of each class that one round of the solver may move."""

from dataclasses import dataclass

import numpy as np

from cbm_jax import devices
from cbm_jax.solver.loss import GROUP, Params, SparseParams
from cbm_jax.solver.penalty import Penalty

_LEAST_SPARE = 8
_LEAST_CAPACITY = 32
_LEAST_PADDING = 128
_GATHER_COST = 8  # on a CPU, of a gathered product against a dense one of the same size


@dataclass(frozen=True)
class WorkingSet:
    """`slots[c]` are distinct concepts: class c's non-zeros, then those likeliest to join them.

    The first `width` slots are in use. The number of slots comes from a few sizes, as each size
    costs a compilation.
    """

    slots: np.ndarray
    width: int
    concepts: int

    @classmethod
    def choose(cls, weight: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> "WorkingSet":
        concepts = weight.shape[1]
        most = np.count_nonzero(weight, axis=1).max()
        width = min(concepts, GROUP * -(-(most + max(_LEAST_SPARE, most // 5)) // GROUP))
        capacity = min(concepts, _round_up(width, _LEAST_CAPACITY))
        urge = (abs(gradient) if penalty.lower < 0 else np.maximum(-gradient, 0)) * penalty.allowed
        rank = np.where(weight != 0, -np.inf, -urge)
        slots = np.argpartition(rank, capacity - 1, axis=1)[:, :capacity]
        order = np.take_along_axis(rank, slots, axis=1).argsort(axis=1, kind="stable")
        return cls(np.take_along_axis(slots, order, axis=1).astype(np.int32), int(width), concepts)

    @property
    def sparse(self) -> bool:
        """Whether products on the slots alone beat dense ones."""
        return devices.on_cpu() and self.width * _GATHER_COST <= self.concepts

    def restrict(self, penalty: Penalty) -> Penalty:
        allowed = np.broadcast_to(penalty.allowed, (len(self.slots), self.concepts))
        in_use = np.arange(self.slots.shape[1]) < self.width
        return penalty._replace(allowed=np.take_along_axis(allowed, self.slots, axis=1) & in_use)

    def gather(self, dense: Params) -> Params:
        return Params(np.take_along_axis(dense.weight, self.slots, axis=1), dense.bias)

    def scatter(self, params: Params) -> Params:
        weight = np.zeros((len(self.slots), self.concepts), params.weight.dtype)
        np.put_along_axis(weight, self.slots, params.weight, axis=1)
        return Params(weight, params.bias)

    def for_pass(self, params: Params) -> Params | SparseParams:
        """`params`, which are by slot, in the form that makes the logits fastest."""
        if not self.sparse:
            return self.scatter(params)
        # Moving the zeros last lets the logits stop early, but the gradient needs the slots fixed.
        filled = np.flatnonzero(params.weight.any(axis=0)).max(initial=-1) // GROUP + 1
        capacity = self.slots.shape[1]
        padding = ((0, 0), (0, _round_up(capacity, _LEAST_PADDING) - capacity))
        weight, slots = np.pad(params.weight, padding), np.pad(self.slots, padding)
        wanted = -(-self.width // GROUP)
        return SparseParams(weight, params.bias, slots, int(filled), wanted)


def _round_up(size: int, least: int) -> int:
    """To `least`, twice that, and from there on to one of two sizes an octave."""
    step = max(least, 1 << max(int(size - 1).bit_length() - 2, 0))
    return step * -(-size // step)
