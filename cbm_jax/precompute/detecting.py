"""Running a detector over a store's photos, as an entry's recipe asks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from cbm_jax import progress
from cbm_jax.data.names import readable_class_name
from cbm_jax.data.places import Boxes
from cbm_jax.extras import needs_extra
from cbm_jax.io.store.entry import Entry, Parts, PlannedEntry, Shard, require_same_model
from cbm_jax.io.store.sources import images_of
from cbm_jax.io.store.store import Store
from cbm_jax.precompute.batching import batches
from cbm_jax.precompute.forecast import Forecast, announce
from cbm_jax.precompute.pretrained import release_gpu_memory
from cbm_jax.precompute.reuse import covered_rows, known_boxes, pictures_left
from cbm_jax.progress import Advance


def detect(
    name: str,
    store: Store,
    plan: PlannedEntry,
    open_picture: Callable[[int], Image.Image],
    device: str | None = None,
    shard: Shard = (0, 1),
    batch_size: int | None = None,
    same_as: Entry | None = None,
) -> Entry | None:
    """Fill `plan` with the boxes of the detector `name`, which must be the one of `same_as`."""
    progress.stage(f"Loading the detector {name}")
    with needs_extra("precompute", f"The detector {name}"):
        from cbm_jax.precompute.detectors import load_detector
        from cbm_jax.precompute.detectors.base import Prompt
    recipe, inputs = plan.recipe, plan.recipe.get("inputs", "verbatim")
    detector = load_detector(name, recipe["concepts"], device, inputs)
    if same_as:
        require_same_model(same_as.origin, detector.origin, f"made {same_as.path}")
    batch_size = batch_size or detector.batch_size
    lowest = detector.floor if recipe["floor"] is None else recipe["floor"]
    by_class = [Prompt(tuple(range(len(recipe["concepts"]))))] * len(store.classes)
    if recipe["prompts"] == "class":
        lists = zip(recipe["class_concepts"], store.classes, strict=True)
        by_class = [Prompt(tuple(listed), readable_class_name(label)) for listed, label in lists]

    def prepare(row: int) -> Any:
        return detector.request(row, open_picture(row), by_class[store.labels[row]])

    origin = {**detector.origin, "floor": lowest, "threshold": max(detector.threshold, lowest)}
    known_in, is_covered = known_boxes(store, plan, origin), covered_rows(store, recipe)
    # Only images with one prompt share a pass of Grounding DINO. Where the classes are
    # shuffled, an accelerator needs chunks large enough to hold a batch of each.
    by_prompt = inputs == "vlg-cbm" and recipe["prompts"] == "class"
    is_shuffled = (np.diff(store.labels[: store.sizes["train"]]) < 0).any()
    needs_room = by_prompt and is_shuffled and detector.model.device.type != "cpu"
    least_chunk = batch_size * len(store.classes) if needs_room else 0

    def compute(rows: range, advance: Advance) -> Parts:
        known = {row: boxes for row, boxes in known_in(rows).items() if is_covered[row]}
        left = [row for row in rows if is_covered[row] and row not in known]
        advance(len(known))
        if by_prompt:
            left.sort(key=lambda row: store.labels[row])
        parts = batches(left, prepare, batch_size, advance)
        found = [detector.detect(list(batch.values()), lowest) for batch in parts]
        return {"boxes": Boxes.concatenate([*known.values(), *found]).in_order().to_table()}

    label = "Detecting concepts"
    return plan.fill(origin, recipe["rows"], compute, label, shard, least_chunk, is_covered)


def in_all_training_photos(store: Store, few: Entry, device: str | None) -> Entry | None:
    """Ask every training and validation photo what the entry `few` asked some of them."""
    recipe = {key: value for key, value in few.recipe.items() if key != "per_class"}
    plan = store.plan("detections", recipe | {"rows": store.split("test").start})
    name, pictures = few.origin["model"], images_of(store)
    announce(Forecast({name: pictures_left(store, plan)}), device)
    entry = detect(name, store, plan, pictures, device, same_as=few)
    release_gpu_memory()
    return entry
