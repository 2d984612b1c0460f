"""What every detector takes and gives."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

from cbm_jax.data.places import Boxes
from cbm_jax.precompute.loading import describe


class Prompt(NamedTuple):
    """What to look for in one image: concepts by index, and its class if that may be told."""

    concepts: tuple[int, ...]
    class_name: str | None = None


class Request(NamedTuple):
    row: int
    pixels: torch.Tensor
    size: tuple[int, int]  # width and height, before preprocessing
    prompt: Prompt


class Detector(ABC):
    """Finds boxes of concepts. Scores differ between detectors, so each has its `threshold`."""

    threshold: ClassVar[float]  # the default score above which a concept is present
    floor: ClassVar[float]  # the default score down to which boxes are stored

    def __init__(self, name: str, model: Any, processor: Any, concepts: Sequence[str]) -> None:
        self.model = model
        self.processor = processor
        self.concepts = concepts
        self.origin = describe(name, model, json.loads(processor.image_processor.to_json_string()))

    @property
    def batch_size(self) -> int:
        return 4

    def request(self, row: int, image: Image.Image, prompt: Prompt) -> Request:
        pixels = self.processor.image_processor(images=image, return_tensors="pt")["pixel_values"]
        return Request(row, pixels[0], image.size, prompt)

    @torch.inference_mode()
    def detect(self, requests: Sequence[Request], floor: float) -> Boxes:
        """Every pair of a box and a requested concept that scores above `floor`."""
        found = []
        for request, scores, centred in self.score(requests):
            box, column = torch.nonzero(scores > floor, as_tuple=True)
            centre, extent = centred[box, :2], centred[box, 2:]
            corners = torch.cat([centre - extent / 2, centre + extent / 2], dim=1).clip(0, 1)
            concept = np.array(request.prompt.concepts)[column.cpu().numpy()]
            score = scores[box, column].cpu().numpy()
            found.append(
                Boxes(np.full(len(box), request.row), concept, score, corners.cpu().numpy())
            )
        boxes = Boxes.concatenate(found)
        return boxes.take(np.lexsort((-boxes.score, boxes.concept, boxes.row)))

    @abstractmethod
    def score(
        self, requests: Sequence[Request]
    ) -> Iterator[tuple[Request, torch.Tensor, torch.Tensor]]:
        """Requests with their scores (boxes × the prompt's concepts) and boxes, in any order.

        Boxes are centre, width and height, as fractions of the image. A request may be answered
        in parts, each with a prompt of just the concepts that it scores.
        """
