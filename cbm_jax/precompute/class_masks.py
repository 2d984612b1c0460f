"""Class-conditional boxes from an OWL detector's boxes for all concepts, without running it.

OWL-ViT and OWLv2 score each concept on its own, and are not told the class. Asking about a class's
concepts therefore gives exactly those concepts' share of the boxes that asking about all gives.
Grounding DINO reads the whole prompt at once, so this does not hold for it.
"""

import json
from pathlib import Path

import numpy as np

from cbm_jax.data.boxes import Boxes
from cbm_jax.io.store.entry import Entry, Parts, PlannedEntry
from cbm_jax.io.store.store import Store
from cbm_jax.progress import Advance


def is_owl(detector: str) -> bool:
    """Whether a hub name or a local folder is of the OWL family. No model is loaded."""
    if (config := Path(detector, "config.json")).is_file():
        return json.loads(config.read_bytes()).get("model_type") in ("owlvit", "owlv2")
    return Path(detector).name.lower().startswith(("owlvit", "owlv2"))


def masked_detections(store: Store, plan: PlannedEntry) -> Entry | None:
    """The class-conditional entry that `plan` asks for, if the store has boxes to take it from."""
    source = next((e for e in store.entries("detections") if _covers(e, plan)), None)
    if source is None:
        return None
    names = plan.recipe["concepts"]
    position = {name: at for at, name in enumerate(names)}
    renumbered = np.array([position.get(name, -1) for name in source.recipe["concepts"]])
    is_listed = np.zeros((len(store.classes), len(names) + 1), bool)  # the last column is for -1
    for row, listed in zip(is_listed, plan.recipe["class_concepts"], strict=True):
        row[listed] = True

    def compute(rows: range, advance: Advance) -> Parts:
        boxes = Boxes.from_table(source.table("boxes", rows=np.array(rows)))
        boxes = boxes._replace(concept=renumbered[boxes.concept])
        advance(len(rows))
        kept = boxes.take(is_listed[store.labels[boxes.row], boxes.concept])
        return {"boxes": kept.in_order().to_table()}

    label = "Taking each class's boxes from those of all concepts"
    return plan.fill(source.origin, plan.recipe["rows"], compute, label)


def _covers(entry: Entry, plan: PlannedEntry) -> bool:
    held, asked = entry.recipe, plan.recipe
    processor = entry.origin.get("preprocessing", {}).get("image_processor_type", "")
    return (
        (held.get("prompts"), asked["prompts"]) == ("all", "class")
        and processor.lower().startswith("owl")
        and all(held.get(key) == asked[key] for key in ("model", "files", "floor"))
        and held["rows"] >= asked["rows"]
        and set(held["concepts"]) >= set(asked["concepts"])
    )
