"""Any Flax module as a concept layer."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from cbm_jax.data.groups import GroupPositions
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, some
from cbm_jax.nn.groups import group_log_odds


class OwnLayer(nnx.Module):
    """Gives a user's module, from a batch of inputs to its logits, the methods of `ConceptLayer`.

    Attributes:
        module: a copy of theirs, set to evaluate. Its dropout draws from the key of a call.
        input_shape: that of one image's input.
        columns: which of the module's outputs are the concepts. A ban leaves some out.
    """

    def __init__(
        self,
        module: nnx.Module,
        input_shape: tuple[int, ...],
        columns: ArrayLike,
        groups: GroupPositions = (),
    ) -> None:
        self.module, self.input_shape, self.groups = module, input_shape, groups
        self.columns: Any = nnx.Variable(np.asarray(columns, np.int32))

    @classmethod
    def of(cls, module: Any, input_shape: tuple[int, ...], n_concepts: int) -> Self:
        """Checks that the module can be trained here, and gives a logit for each concept."""
        module = _for_evaluation(module)
        try:
            batch = jax.ShapeDtypeStruct((2, *input_shape), np.float32)
            shape = getattr(jax.eval_shape(lambda m, x: m(x), module, batch), "shape", None)
        except (TypeError, ValueError, AssertionError) as error:
            raise CbmError(
                f"The layer cannot take a batch of inputs of shape {input_shape}: {error}"
            ) from error
        if shape != (2, n_concepts):
            raise CbmError(
                f"The layer must give each image a logit for each of the {n_concepts} concepts, "
                f"but for two images its output has the shape {shape}."
            )
        return cls(module, input_shape, np.arange(n_concepts))

    @classmethod
    def restored(cls, description: Json, arrays: Mapping[str, Any], module: Any) -> Self:
        """From what `description` and `arrays` gave, and a module that is built like the first."""
        name, columns = description["module"]["class"], description["module"]["columns"]
        if module is None:
            raise CbmError(
                f"This model's concept layer is a {name}, whose weights are saved but whose code "
                f"is not. Build one as before, and pass it: cbm.load(folder, layer={name}(…))."
            )
        module = _for_evaluation(module)
        variables = _variables(module)
        shapes = {path: variable.shape for path, variable in variables.items()}
        if odd := shapes.items() ^ {path: array.shape for path, array in arrays.items()}.items():
            paths = sorted({path for path, _ in odd})
            raise CbmError(f"The layer is not built like the saved {name}, in {some(paths)}.")
        for path, variable in variables.items():
            variable.set_value(arrays[path])
        return cls(module, tuple(description["module"]["input_shape"]), columns)

    def __call__(self, inputs: ArrayLike, key: Array | None = None) -> Array:
        """The concept logits. With a `key`, dropout is active."""
        module, x = self.module, jnp.asarray(inputs, jnp.float32)
        if key is not None:
            module = nnx.clone(module)
            for number, dropout in enumerate(_of_type(module, nnx.Dropout)):
                dropout.deterministic = False
                dropout.rngs = nnx.data(nnx.Rngs(jax.random.fold_in(key, number)))
        leading = x.shape[: x.ndim - len(self.input_shape)]
        logits = module(x.reshape(-1, *self.input_shape))[:, self.columns.get_value()]
        return group_log_odds(logits.reshape(*leading, -1), self.groups)

    @property
    def n_concepts(self) -> int:
        return self.columns.shape[0]

    @property
    def description(self) -> Json:
        about = {"class": type(self.module).__name__, "input_shape": self.input_shape}
        return {"module": about | {"columns": np.asarray(self.columns[...]).tolist()}}

    def arrays(self) -> dict[str, Any]:
        """The module's weights by their paths, in NumPy."""
        return {path: np.asarray(each[...]) for path, each in _variables(self.module).items()}

    def select(self, kept: np.ndarray) -> "OwnLayer":
        """The layer with only these outputs, and without groups."""
        return OwnLayer(self.module, self.input_shape, self.columns[...][kept])

    def as_step(self) -> Partial:
        """This layer as a function that is a pytree, which is what `Table.then` takes."""
        return Partial(OwnLayer.__call__, self)


def _for_evaluation(module: Any) -> nnx.Module:
    """A copy that has no state which changes as it is called."""
    if not isinstance(module, nnx.Module):
        raise CbmError(f"layer must be a flax.nnx.Module, but is a {type(module).__name__}.")
    module = nnx.clone(module)
    if any(not norm.use_running_average for norm in _of_type(module, nnx.BatchNorm)):
        raise CbmError(
            "The layer has a BatchNorm, whose statistics would not be updated in training. Use a "
            "LayerNorm, or call layer.eval() first to keep the statistics as they are."
        )
    for dropout in _of_type(module, nnx.Dropout):
        dropout.deterministic, dropout.rngs = True, nnx.data(None)
    if jax.tree.leaves(nnx.state(module, nnx.RngState)):
        raise CbmError(
            "The layer keeps random keys. Of random parts, only nnx.Dropout is supported."
        )
    return module


def _of_type(module: nnx.Module, kind: type) -> list[Any]:
    return [part for _, part in nnx.iter_graph(module) if isinstance(part, kind)]


def _variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    found = nnx.iter_graph(module)
    return {".".join(map(str, path)): v for path, v in found if isinstance(v, nnx.Variable)}
