"""The few concepts of each class that one round of the solver may move."""

from dataclasses import dataclass

import numpy as np

from cbm_jax import devices
from cbm_jax.solver.loss import GROUP, Params, SparseParams
from cbm_jax.solver.penalty import Penalty

_LEAST_SPARE = 8
_GATHER_COST = 8  # on a CPU, of a gathered product against a dense one of the same size


@dataclass(frozen=True)
class WorkingSet:
    """`members[c]` are distinct concepts: class c's non-zeros, then those likeliest to join them.

    On a working set, parameters are one matrix: a column for each of `capacity` slots, of which
    the members fill the first, and a last column for the bias.
    """

    members: np.ndarray
    concepts: int

    @classmethod
    def choose(cls, weight: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> "WorkingSet":
        most = np.count_nonzero(weight, axis=1).max()
        width = min(weight.shape[1], _round_up(most + max(_LEAST_SPARE, most // 5), GROUP))
        urge = (abs(gradient) if penalty.lower < 0 else np.maximum(-gradient, 0)) * penalty.allowed
        rank = np.where(weight != 0, -np.inf, -urge)
        members = np.argpartition(rank, width - 1, axis=1)[:, :width]
        order = np.take_along_axis(rank, members, axis=1).argsort(axis=1, kind="stable")
        return cls(np.take_along_axis(members, order, axis=1).astype(np.int32), weight.shape[1])

    @property
    def width(self) -> int:
        return self.members.shape[1]

    @property
    def capacity(self) -> int:
        """Generous, as each capacity costs a compilation; less so with many classes."""
        least = 96 if len(self.members) <= 256 else 32
        doublings = (-(-self.width // least) - 1).bit_length()
        return min(least << doublings, _round_up(self.concepts, GROUP))

    @property
    def sparse(self) -> bool:
        """Whether products on the slots alone beat dense ones."""
        return devices.on_cpu() and self.width * _GATHER_COST <= self.concepts

    def by_slot(self, dense: np.ndarray) -> np.ndarray:
        """The members' entries of what broadcasts to classes × concepts; zero in spare slots."""
        dense = np.broadcast_to(dense, (len(self.members), self.concepts))
        taken = np.take_along_axis(dense, self.members, axis=1)
        return np.pad(taken, ((0, 0), (0, self.capacity - self.width)))

    def restrict(self, penalty: Penalty) -> Penalty:
        return penalty._replace(allowed=self.by_slot(penalty.allowed))

    def gather(self, dense: Params) -> np.ndarray:
        return np.column_stack([self.by_slot(dense.weight), dense.bias])

    def scatter(self, params: np.ndarray) -> Params:
        weight = np.zeros((len(params), self.concepts), params.dtype)
        np.put_along_axis(weight, self.members, params[:, : self.width], axis=1)
        return Params(weight, params[:, -1].copy())

    def as_sparse(self, params: np.ndarray) -> SparseParams:
        weight, slots = params[:, :-1], self.by_slot(np.arange(self.concepts, dtype=np.int32))
        filled = int(np.flatnonzero(weight.any(axis=0)).max(initial=-1)) // GROUP + 1
        return SparseParams(weight, params[:, -1], slots, filled, -(-self.width // GROUP))

    def for_logits(self, params: np.ndarray) -> Params | SparseParams:
        return self.as_sparse(params) if self.sparse else self.scatter(params)


def _round_up(size: int, step: int) -> int:
    return int(step * -(-size // step))
