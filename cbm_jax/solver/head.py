"""A sparse linear classifier, with the evidence that it was solved."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError
from cbm_jax.solver.arrays import AnyArray
from cbm_jax.solver.inputs import in_order
from cbm_jax.solver.losses import Loss, choose_loss

_EVIDENCE = ("lam", "l1_ratio", "kkt", "converged", "steps", "source_nec")
_LEAVES = ("weight", "bias", *_EVIDENCE)
_STATIC = ("variant", "concepts", "multilabel", "own_loss")


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, kw_only=True)
class Head:
    """A linear classifier whose logits are `X @ weight.T + bias`.

    It is a pytree, so it can pass through `jax.jit`, `jax.grad` and `jax.vmap`. Its methods give
    JAX arrays for JAX arrays, and NumPy arrays for anything else.

    Attributes:
        weight: classes × concepts, with exact zeros.
        bias: one for each class. It is float64 where float32 would be too coarse for the data.
        classes: the labels that the rows of `weight` stand for, sorted.
        lam: the strength of the penalty.
        l1_ratio: the L1 term's share of it.
        kkt: the largest violation of the optimality conditions, divided by `lam`. A pruned head
            reports that of the solution it was pruned from; a refitted one, that of its own
            problem, which has no L1 term and only the kept weights.
        converged: whether `kkt` is within the tolerance that was asked for.
        steps: how many the solver took at `lam`.
        source_nec: the NEC before pruning.
        variant: the options that set this head apart from the paper's, such as `("refit",)`.
        concepts: the names of the columns, if they are known. The columns of a DataFrame are then
            matched by name.
        multilabel: whether each row of `weight` is a yes-or-no label of its own. `classes` are
            then in the order of the labels' columns.
        own_loss: the loss, if the head was fitted with neither the softmax nor sigmoids.
    """

    weight: np.ndarray = field(repr=False)
    bias: np.ndarray = field(repr=False)
    classes: np.ndarray = field(repr=False)
    lam: float
    l1_ratio: float
    kkt: float
    converged: bool
    steps: int
    source_nec: float
    variant: tuple[str, ...] = ()
    concepts: tuple[str, ...] | None = field(default=None, repr=False)
    multilabel: bool = False
    own_loss: Loss | None = field(default=None, repr=False)

    @property
    def nec(self) -> float:
        """The number of effective concepts: non-zero weights per class."""
        count = (self.weight != 0).sum(axis=(-2, -1))
        return (int(count) if isinstance(count, np.integer) else count) / self.weight.shape[-2]

    def evidence(self) -> dict[str, Any]:
        """How the head was solved, as JSON."""
        return {name: np.asarray(getattr(self, name)).tolist() for name in _EVIDENCE}

    def logits(self, X: Any) -> AnyArray:
        """Rows × classes."""
        return _joined(self._logit_batches(X))

    def predict_proba(self, X: Any) -> AnyArray:
        """Rows × classes: the softmax of the logits or, with `multilabel`, each one's sigmoid."""
        return _joined(self._loss.probabilities(logits.T).T for logits in self._logit_batches(X))

    def predict(self, X: Any) -> AnyArray:
        """The label of each row's largest logit.

        With `multilabel` it is rows × labels, true where the probability is above one half.
        """
        decisions = _joined(self._loss.decide(logits.T).T for logits in self._logit_batches(X))
        return self._loss.as_labels(decisions, self.classes)

    @property
    def _loss(self) -> Loss:
        return choose_loss(self.multilabel, self.own_loss)

    def _logit_batches(self, X: Any) -> Iterator[AnyArray]:
        if self.weight.ndim != 2:
            raise CbmError(
                "This is a batch of heads. Map over it: jax.vmap(lambda head: head.logits(X))."
            )
        if self.concepts is not None:
            X = in_order(X, self.concepts, "X")
        if isinstance(X, jax.Array) or isinstance(self.weight, jax.core.Tracer):
            self._require_width("X", jnp.shape(X)[-1])
            yield jnp.matmul(jnp.asarray(X), self.weight.T, precision="highest") + self.bias
            return
        table, weight, bias = Table.of(X), np.asarray(self.weight), np.asarray(self.bias)
        self._require_width(table.name, table.width)
        table.require_finite()
        # On columns far from zero, a logit is a small difference of large terms.
        for _, rows in table.batches(in_float64=table.is_rounded or bias.dtype == float):
            yield (rows @ weight.T + bias).astype(np.result_type(table.dtype, weight), copy=False)

    def _require_width(self, name: str, width: int) -> None:
        if width != self.weight.shape[1]:
            raise CbmError(
                f"{name} has {width} columns, and the head was fitted on {self.weight.shape[1]}."
            )

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        classes = np.asarray(self.classes)
        static = (getattr(self, name) for name in _STATIC)
        return leaves, (tuple(classes.tolist()), classes.dtype, *static)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Self:
        fields = dict(zip(_LEAVES + _STATIC, (*leaves, *static[2:]), strict=True))
        return cls(classes=np.array(*static[:2]), **fields)


def _joined(batches: Iterator[AnyArray]) -> AnyArray:
    first, *rest = batches
    return np.concatenate([first, *rest]) if rest else first
