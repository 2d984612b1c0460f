"""A softmax over each group of concepts of which one holds at a time."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from cbm_jax.data.groups import GroupPositions
from cbm_jax.errors import CbmError


def checked_positions(groups: Sequence[Sequence[int]], concepts: int) -> GroupPositions:
    """`groups` in a form that can be hashed, so that a module can hold it under `jax.jit`."""
    positions = tuple(tuple(int(at) for at in group) for group in groups)
    members = [at for group in positions for at in group]
    is_partition = len(set(members)) == len(members) and set(members) <= set(range(concepts))
    if not is_partition or any(len(group) < 2 for group in positions):
        raise CbmError(
            f"Each of groups must list two or more positions from 0 to {concepts - 1}, and no "
            f"position twice, unlike {positions}."
        )
    return positions


def with_groups(layer: Any, groups: GroupPositions) -> Any:
    """Gives a layer that was just built from its arrays a softmax over each of these groups."""
    layer.groups = groups
    return layer


@cache
def layer_function(kind: Any, groups: GroupPositions) -> Callable[[dict[str, Any], Array], Array]:
    """Of a layer's arrays and its inputs. Layers that are alike share it, and its compilations."""
    return lambda arrays, inputs: with_groups(kind.from_arrays(**arrays), groups)(inputs)


def group_log_odds(
    logits: Float[ArrayLike, "... concepts"], groups: Sequence[Sequence[int]]
) -> Float[Array, "... concepts"]:
    """The logits, with those in a group replaced by their log-odds under the group's softmax.

    The sigmoid of every output is then its concept's probability, in a group or not.

    Args:
        logits: one for each concept.
        groups: for each group, the positions of its concepts.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import cbm_jax as cbm
        >>> log_odds = cbm.nn.group_log_odds(jnp.zeros(5), [[0, 1, 2, 3]])
        >>> [round(p, 2) for p in jax.nn.sigmoid(log_odds).tolist()]
        [0.25, 0.25, 0.25, 0.25, 0.5]
    """
    logits = jnp.asarray(logits)
    if not len(groups):
        return logits
    members, is_member = padded_members(checked_positions(groups, logits.shape[-1]))
    z = jnp.where(is_member, logits[..., members], -jnp.inf)
    # 1 − p loses all its digits for a sure value, so the likeliest is set against its rivals' sum.
    is_top = z.argmax(axis=-1, keepdims=True) == np.arange(members.shape[1])
    rivals = jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, z), axis=-1, keepdims=True)
    log_p = jnp.where(is_top | ~is_member, -1, jax.nn.log_softmax(z))
    log_odds = jnp.where(is_top, z - rivals, log_p - jnp.log1p(-jnp.exp(log_p)))
    return logits.at[..., members[is_member]].set(log_odds[..., is_member])


def padded_members(groups: GroupPositions) -> tuple[np.ndarray, np.ndarray]:
    """Groups × the largest size: the members' positions, and which of those are real."""
    sizes = np.array([len(group) for group in groups])
    is_member = np.arange(sizes.max()) < sizes[:, None]
    members = np.zeros(is_member.shape, np.int32)
    members[is_member] = np.concatenate(groups)
    return members, is_member
