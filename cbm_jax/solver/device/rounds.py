"""Rounds for a path: each is one call, from which only a few scalars come back."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from cbm_jax import devices
from cbm_jax.solver.curvature import require_room
from cbm_jax.solver.device import compiled
from cbm_jax.solver.device.placement import blocks_of, place_rows, place_targets
from cbm_jax.solver.device.round import MOST_STEPS, Request
from cbm_jax.solver.device.rows import DeviceRows
from cbm_jax.solver.either import AnyArray
from cbm_jax.solver.momentum import FIRST_DAMPING
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.solution import Caution, Outcome, Params, Point, Schedule, Summary
from cbm_jax.solver.training_set import TrainingSet

_AIM = 0.8  # of the goal, as the steps' gradient is a little off the closing pass's


class DeviceRounds:
    # A round's closing pass costs as much as ten of its steps, so rounds are few and long.
    schedule = Schedule(rough=(16, 8), rough_kkt=0.04, first=12, later=MOST_STEPS)

    def __init__(self, data: TrainingSet) -> None:
        self.caution = Caution()
        self._mesh, self._dtype = devices.mesh(), data.table.dtype
        self._moments = devices.replicate(data.moments)
        X, mean = place_rows(data), devices.replicate(data.centre)
        rounded = compiled.rounded_rows(self._mesh, blocks_of(data), X, mean)
        self._rows = DeviceRows(X, mean, rounded, *place_targets(data), data.loss, devices.ROWS)

    def reweighted(self, data: TrainingSet) -> Self:
        other = copy(self)
        other.caution, other._moments = Caution(), devices.replicate(data.moments)
        other._rows = replace(self._rows, weights=place_targets(data)[1])
        return other

    def keep(self, array: AnyArray) -> AnyArray:
        return devices.replicate(array)

    def evaluate(self, params: Params) -> Point:
        return compiled.exact_pass(self._mesh, self._rows, params)

    def summarise(self, point: Point, penalty: Penalty, known: Summary) -> Summary:
        return known._replace(violation=np.inf)  # the next round finds out, and may take no step

    def run(
        self, start: Point, known: Summary, penalty: Penalty, goal: float, most: int, carried: Any
    ) -> Outcome:
        """`carried` is the last round's damping. Its momentum is not kept."""
        classes, concepts = start.params.weight.shape
        size = compiled.round_size(int(known.widest), concepts, self.caution.effort)
        require_room(classes, size.capacity, self._dtype, on_device=True)
        number = self._dtype.type
        request = Request(number(_AIM * goal), np.int32(most), number(carried or FIRST_DAMPING))
        end, report = compiled.one_round(
            self._mesh, size, self._rows, self._moments, start, penalty, request
        )
        summary, steps, damping = jax.device_get(report)
        return Outcome(end, summary, int(steps), damping, damping)
