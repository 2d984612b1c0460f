"""Switches of concepts that change a decision: the fewest for a linear head, and some for any."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import Bounds, milp
from scipy.sparse import csr_array, eye_array, hstack

from cbm_jax.errors import warn
from cbm_jax.models.batch import Batch
from cbm_jax.models.interventions import OFF, ON, Interventions
from cbm_jax.models.names import Names
from cbm_jax.tasks.task import FlipGoal

Flip = dict[str, bool] | None
Gains = Float[np.ndarray, "states conditions switches"]
"""What putting each switch in each of its states, such as off and on, does for each condition."""
Moves = list[tuple[int, int]]
"""Pairs of a state and the switch to put in it, the strongest first."""

MOST_GREEDY_CHANGES = 20
_TRIALS_AT_ONCE = 16
_MOST_NODES = 10_000


def greedy_flip(image: Batch, key: str, start: Interventions, target: int | None) -> Flip:
    """Make the change that helps most until the decision flips, then undo the needless ones."""
    model, concepts = image.model, image.model.names.concepts
    free = np.array(list(dict.fromkeys(np.array(concepts)[start.states == 0])))
    is_named = free[:, None] == np.array(concepts)  # two classifiers may share a name
    first = image.decide(key, start).logits[0]
    goal = model.task.flip_goal(first - np.asarray(model.calibration(key).thresholds), target)

    def lead(changes: np.ndarray) -> np.ndarray:
        """For trials × free names, by how much each meets the goal."""
        states = (start.states + changes @ is_named).astype(np.int8)
        states = np.pad(states, ((0, -len(states) % _TRIALS_AT_ONCE), (0, 0)))
        parts = np.split(states, len(states) // _TRIALS_AT_ONCE)
        logits = np.vstack([image.logits_under(key, part[None])[0] for part in parts])
        surplus = (goal.rows @ (logits[: len(changes)] - first).T).T - goal.deficits
        return surplus.min(axis=1) if goal.needs_all else surplus.max(axis=1)

    state, order = np.zeros(len(free), int), list[int]()
    now = -goal.deficits.max() if goal.needs_all else -goal.deficits.min()
    while now < 0:
        steps = np.eye(len(free), dtype=int)[state == 0]
        if not len(steps) or len(order) == MOST_GREEDY_CHANGES:
            return None
        trials = state + np.vstack([OFF * steps, ON * steps])
        if (leads := lead(trials)).max() <= now + 1e-6:
            return None
        order.append(int((trials[leads.argmax()] != state).argmax()))
        state, now = trials[leads.argmax()], leads.max()
    for at in order[-2::-1]:
        without = np.where(np.arange(len(state)) == at, 0, state)
        state = without if lead(without[None])[0] >= 0 else state
    return {str(free[at]): bool(state[at] > 0) for at in order if state[at]}


class Switches(NamedTuple):
    """The changes that can be made before a linear head.

    A concept's switch has the states off and on. A group's has a state for each value.
    """

    states: list[list[tuple[str, bool]]]  # for each switch, its states as items of `values`
    columns: np.ndarray  # the concepts that the switches move
    members: csr_array  # those concepts × switches: which switch moves each
    signs: np.ndarray  # states × those concepts: on or off in that state, or 0 if it has none
    weight: np.ndarray  # classes × those concepts

    @classmethod
    def of(cls, weight: np.ndarray, names: Names, start: Interventions) -> "Switches":
        """Those that move a concept which has a weight, and none that is set already."""
        states_of = {name: [(name, False), (name, True)] for name in names.concepts}
        for group in names.groups:
            for member in group.concepts:
                states_of[member] = [(name, True) for name in group.concepts]
        held = np.flatnonzero((start.states != 0) | ~np.isnan(start.scores))
        fixed = {states_of[names.concepts[k]][0] for k in held}  # a switch goes by its first state
        used = np.flatnonzero(weight.any(axis=0))
        columns = np.array([k for k in used if states_of[names.concepts[k]][0] not in fixed], int)
        by_column = [states_of[names.concepts[k]] for k in columns]
        distinct = {states[0]: states for states in by_column}
        number = {first: at for at, first in enumerate(distinct)}
        cells = np.arange(len(columns)), np.array([number[states[0]] for states in by_column], int)
        members = csr_array((np.ones(len(columns)), cells), (len(columns), len(distinct)))
        signs = np.zeros((max(map(len, by_column), default=2), len(columns)), int)
        for at, (k, states) in enumerate(zip(columns, by_column, strict=True)):
            signs[: len(states), at] = [
                ON if s == (names.concepts[k], True) else OFF for s in states
            ]
        return cls(list(distinct.values()), columns, members, signs, weight[:, columns])

    def fewest(self, goal: FlipGoal, to_on: np.ndarray, to_off: np.ndarray) -> Flip:
        """For one image, given how far each concept's score moves when switched on and off."""
        moves = np.select(
            [self.signs == ON, self.signs == OFF], [to_on[self.columns], to_off[self.columns]]
        )
        gains = np.stack([goal.rows @ ((self.weight * move) @ self.members) for move in moves])
        found = (_for_all if goal.needs_all else _for_any)(goal.deficits, gains)
        return None if found is None else dict(self.states[at][state] for state, at in found)


def _for_any(deficits: np.ndarray, gains: Gains) -> Moves | None:
    """The fewest switches that meet any one condition.

    This is exact, as no switches help a condition more than its best ones.
    """
    totals = np.sort(gains.max(axis=0).clip(min=0), axis=1)[:, ::-1].cumsum(axis=1)
    surplus = totals - deficits[:, None]
    if not len(enough := np.flatnonzero(surplus.max(axis=0) >= 0)):
        return None
    of_easiest = gains[:, surplus[:, enough[0]].argmax()]
    chosen = np.argsort(-of_easiest.max(axis=0), kind="stable")[: enough[0] + 1]
    return [(int(of_easiest[:, k].argmax()), k) for k in chosen]


def _for_all(deficits: np.ndarray, gains: Gains) -> Moves | None:
    """The fewest switches that meet every condition at once, by an integer program.

    A condition becomes a constraint only once a solution has failed it. Of many classes, few do.
    """
    (states, _, switches), flat = gains.shape, np.hstack(list(gains))
    chosen, binding = np.zeros(states * switches, bool), np.zeros(len(deficits), bool)
    while (failed := (flat[:, chosen].sum(axis=1) < deficits) & ~binding).any():
        if not switches:
            return None
        binding |= failed
        one_state = (hstack([eye_array(switches)] * states), 0, 1)
        result = milp(
            np.ones(len(chosen)),
            integrality=1,
            bounds=Bounds(0, (flat[binding] > 0).any(axis=0)),
            constraints=[one_state, (flat[binding], deficits[binding], np.inf)],
            options={"node_limit": _MOST_NODES, "presolve": False},
        )
        if not result.success and (result.mip_node_count or 0) >= _MOST_NODES:
            warn("The search for a flip was cut short, so there may be a better one.")
        if result.x is None:
            return None
        chosen = result.x > 0.5
    strongest = sorted(np.flatnonzero(chosen), key=lambda at: -flat[deficits.argmax(), at])
    return [divmod(at, switches) for at in strongest]
