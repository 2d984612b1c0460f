"""A pure JAX function as ONNX operators.

JAX traces the function to a list of primitives, and each of those has a rule here. Whatever does
not depend on the inputs is computed by JAX, and enters the graph as a constant.

jax2onnx would do this, but its releases that support our JAX need an older Orbax than ours.
"""

import math
from collections.abc import Callable, Sequence
from string import ascii_letters
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from cbm_jax.deploy.graph import Graph, Value
from cbm_jax.errors import CbmError

_LARGEST_FOLDED_BROADCAST = 2**16  # a larger one would only make the file larger

_SAME = {
    **{name: name.capitalize() for name in ("abs", "add", "and", "cos", "div", "erf", "exp")},
    **{name: name.capitalize() for name in ("floor", "log", "max", "min", "mul", "neg", "not")},
    **{name: name.capitalize() for name in ("or", "pow", "sign", "sin", "sqrt", "sub", "tanh")},
    "copy": "Identity",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "stop_gradient": "Identity",
}
_REDUCTIONS = {
    "reduce_and": "ReduceMin",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_sum": "ReduceSum",
}
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
# These only move elements about. Each has the positions of the operands that say where to.
_MOVES = {
    **dict.fromkeys(("concatenate", "pad", "rev", "slice", "split", "stack", "unstack"), range(0)),
    "dynamic_slice": range(1, 99),
    "scatter": range(1, 2),
}


def lower(graph: Graph, function: Callable[..., Any], examples: Any, values: Any) -> Any:
    """Add `function(values)` to the graph, where `values` names tensors shaped like `examples`.

    Returns the function's result, with a pair of a value and its shape in place of each array.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(examples)
    results = _evaluate(graph, traced, jax.tree.leaves(values))
    leaves, tree = jax.tree.flatten(shapes)
    return jax.tree.unflatten(tree, zip(results, leaves, strict=True))


def _evaluate(graph: Graph, closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variable: Any) -> Value:
        value = variable.val if isinstance(variable, Literal) else known[variable]
        return value if isinstance(value, str) else np.asarray(value, variable.aval.dtype)

    for equation in jaxpr.eqns:
        results = _apply(graph, equation, [read(each) for each in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(each) for each in jaxpr.outvars]


def _apply(graph: Graph, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _evaluate(graph, params.get("jaxpr") or params["call_jaxpr"], operands)
    if name == "cond" and not isinstance(operands[0], str):
        return _evaluate(graph, params["branches"][int(operands[0])], operands[1:])
    if name == "optimization_barrier":
        return operands
    varying = [at for at, each in enumerate(operands) if isinstance(each, str)]
    result: Any = equation.outvars[0].aval if equation.outvars else None
    if not varying and (name != "broadcast_in_dim" or result.size <= _LARGEST_FOLDED_BROADCAST):
        return _in_jax(equation, operands)
    if name in _MOVES and not any(at in _MOVES[name] for at in varying):
        return _move(graph, equation, operands, _MOVES[name])
    return [_operator(graph, equation, operands, result)]


def _in_jax(equation: JaxprEqn, operands: list[Any], **changes: Any) -> list[np.ndarray]:
    results = equation.primitive.bind(*operands, **equation.params | changes)
    return [np.asarray(each) for each in jax.tree.leaves(results)]


def _operator(graph: Graph, equation: JaxprEqn, operands: list[Value], result: Any) -> str:
    name, params, op, x = equation.primitive.name, equation.params, graph.op, operands[0]
    if name in _SAME:
        return op(_SAME[name], *operands)
    if name in _REDUCTIONS:
        return op(_REDUCTIONS[name], x, list(params["axes"]), keepdims=0, noop_with_empty_axes=1)
    match name:
        case "argmax" | "argmin":
            kind = "ArgMax" if name == "argmax" else "ArgMin"
            found = op(kind, graph.cast(x, np.float32), axis=params["axes"][0], keepdims=0)
            return graph.cast(found, result.dtype)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], _shape(equation, 0), strict=True))
            aligned = graph.reshape(x, [sizes.get(axis, 1) for axis in range(result.ndim)])
            return op("Expand", aligned, list(result.shape))
        case "convert_element_type":
            return graph.cast(x, result.dtype)
        case "dot_general":
            return op("Einsum", *operands, equation=_subscripts(equation))
        case "erfc":
            return op("Sub", result.dtype.type(1), op("Erf", x))
        case "expm1":
            return op("Sub", op("Exp", x), result.dtype.type(1))
        case "gather":
            return _gather(graph, equation, *operands)
        case "integer_pow" | "square":
            return op("Pow", x, result.dtype.type(params.get("y", 2)))
        case "is_finite":
            return op("Not", op("Or", op("IsNaN", x), op("IsInf", x)))
        case "log1p":
            return op("Log", op("Add", x, result.dtype.type(1)))
        case "ne":
            return op("Not", op("Equal", *operands))
        case "rem":
            return op("Mod", *operands, fmod=1)
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return graph.reshape(x, result.shape)
        case "rsqrt":
            return op("Reciprocal", op("Sqrt", x))
        case "select_n":
            return _select(graph, x, operands[1:], result.dtype)
        case "transpose":
            return op("Transpose", x, perm=list(params["permutation"]))
    raise CbmError(
        f"The model uses JAX's operation {name!r}, which cannot be converted to ONNX. Write it "
        "with other operations, or export its arrays, without --onnx."
    )


def _select(graph: Graph, which: Value, cases: list[Value], dtype: Any) -> str:
    wide = dtype if dtype.kind == "f" else np.int64  # ONNX Runtime's Where lacks the narrow types
    which, chosen = graph.cast(which, np.int64), graph.cast(cases[0], wide)
    for number, case in enumerate(cases[1:], 1):
        is_this = graph.op("Equal", which, np.int64(number))
        chosen = graph.op("Where", is_this, graph.cast(case, wide), chosen)
    return graph.cast(chosen, dtype)


def _move(graph: Graph, equation: JaxprEqn, operands: list[Value], fixed: range) -> list[Value]:
    """JAX moves the elements' positions in their place, which shows where each one comes from."""
    numbered, parts, start = list(operands), [], 0
    for at in (at for at in range(len(operands)) if at not in fixed):
        numbered[at] = start + _positions(_shape(equation, at))
        parts.append(graph.reshape(operands[at], [-1]))
        start += numbered[at].size
    joined = graph.op("Concat", *parts, axis=0)
    return [graph.op("Gather", joined, sources) for sources in _in_jax(equation, numbered)]


def _gather(graph: Graph, equation: JaxprEqn, array: Value, starts: Value) -> str:
    """Each element's position is what it would be if every slice began at 0, plus its start's."""
    shape, numbers = _shape(equation, 0), equation.params["dimension_numbers"]
    at_zero = [_positions(shape), np.zeros(_shape(equation, 1), np.int32)]
    (base,) = _in_jax(equation, at_zero, mode=jax.lax.GatherScatterMode.CLIP)
    axes = list(numbers.start_index_map)
    last = np.subtract(shape, equation.params["slice_sizes"])[axes].tolist()
    strides = [math.prod(shape[axis + 1 :]) for axis in axes]
    clipped = graph.op("Min", graph.op("Max", graph.cast(starts, np.int64), [0]), last)
    shifts = graph.op("ReduceSum", graph.op("Mul", clipped, strides), [-1])
    aligned = [1 if axis in numbers.offset_dims else size for axis, size in enumerate(base.shape)]
    positions = graph.op("Add", graph.cast(base, np.int64), graph.reshape(shifts, aligned))
    return graph.op("Gather", graph.reshape(array, [-1]), positions)


def _subscripts(equation: JaxprEqn) -> str:
    """A `dot_general` as an einsum. Its result has the batch axes, and then those that are left."""
    summed, batch = equation.params["dimension_numbers"]
    letters = iter(ascii_letters)
    left, right = ([next(letters) for _ in _shape(equation, at)] for at in (0, 1))
    for of_left, of_right in zip((*summed[0], *batch[0]), (*summed[1], *batch[1]), strict=True):
        right[of_right] = left[of_left]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join([left[axis] for axis in batch[0]] + free)}"


def _shape(equation: JaxprEqn, operand: int) -> tuple[int, ...]:
    return equation.invars[operand].aval.shape  # type: ignore[attr-defined]


def _positions(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
