"""What a language model is asked about a class, and keeping its replies."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from cbm_jax.data.origin import Json
from cbm_jax.errors import warn
from cbm_jax.extras import needs_extra
from cbm_jax.io.download import cache_folder
from cbm_jax.io.files import write_json
from cbm_jax.precompute.proposals.replies import Reply
from cbm_jax.precompute.specs import model_recipe
from cbm_jax.progress import track

DEFAULT_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
TEMPERATURE = 0.7


Messages = list[dict[str, str]]

_FORM = "Answer with a list of up to {most} items, each of one to four words, and nothing else."


class Question(NamedTuple):
    text: str
    most: int
    examples: dict[str, str]  # the items of a good answer, by class


QUESTIONS = {
    "features": Question(
        'Which visible parts, colours, shapes and textures identify "{}" in a photo?',
        8,
        {
            "accordion": "pleated bellows|rows of round buttons|piano keys|leather straps|"
            "a boxy case|a glossy finish",
            "walrus": "long ivory tusks|wrinkled brown skin|bristly whiskers|broad flippers|"
            "a bulky body|small eyes",
        },
    ),
    "surroundings": Question(
        'What else is often in a photo of "{}"?',
        5,
        {
            "accordion": "a street musician|sheet music|a stage|folk dancers",
            "walrus": "ice floes|a rocky shore|cold sea water|snow",
        },
    ),
    "categories": Question(
        'Which broader categories does "{}" belong to?',
        3,
        {
            "accordion": "musical instrument|keyboard instrument",
            "walrus": "marine mammal|animal",
        },
    ),
}


def conversation(kind: str, name: str, subject: str | None = None) -> Messages:
    """Two solved examples, then the question. Some chat templates refuse a system message."""
    question = QUESTIONS[kind]

    def asking(about: str, lead: str = "") -> dict[str, str]:
        text = f"{lead}{question.text.format(about)} {_FORM.format(most=question.most)}"
        return {"role": "user", "content": text}

    messages = []
    for example, items in question.examples.items():
        answer = "\n".join(f"- {item}" for item in items.split("|"))
        messages += [asking(example), {"role": "assistant", "content": answer}]
    return [*messages, asking(name, f"The next photos are of {subject}. " if subject else "")]


class Request(NamedTuple):
    messages: Messages
    sample: int  # tells repeats of one question apart
    max_tokens: int

    def digest(self, model: Json | None = None) -> str:
        content = json.dumps([model, TEMPERATURE, *self], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:32]


Answered = list[tuple[Request, Reply]]


class LanguageModel(Protocol):
    name: str
    identity: Json  # whatever decides its replies, besides the request
    is_seeded: bool  # whether a request always gets the same reply

    def replies(self, requests: Sequence[Request]) -> Iterator[Answered]:
        """Yield the replies in any order, each batch as soon as it is there."""


def ask(model: LanguageModel, requests: Sequence[Request]) -> list[Reply]:
    """A reply to each request. Each is kept as it arrives, so a failure loses none.

    An empty reply does not count as kept, so the next command asks again, if that could help.
    """
    folder = cache_folder() / "replies"

    def file_of(request: Request) -> Path:
        return folder / f"{request.digest(model.identity)}.json"

    files = list(map(file_of, requests))
    distinct = dict(zip(files, requests, strict=True))
    known = {file: reply for file in distinct if (reply := _recall(file))}
    if not model.is_seeded:
        known = {file: reply for file, reply in known.items() if reply.text.strip()}
    if new := [request for file, request in distinct.items() if file not in known]:
        folder.mkdir(parents=True, exist_ok=True)  # fail before anything is paid for
        with track(f"Asking {model.name}", len(distinct), len(known)) as advance:
            for batch in model.replies(new):
                for request, reply in batch:
                    known[file := file_of(request)] = reply
                    question = request.messages[-1]["content"]
                    write_json(file, {"question": question, **reply._asdict()})
                advance(len(batch))
    return [known[file] for file in files]


def _recall(file: Path) -> Reply | None:
    try:
        saved = json.loads(file.read_text(encoding="utf-8"))
        return Reply(saved["text"], saved["cut_off"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        warn(f"{file} is damaged, so its question is asked again.")
        return None


class LocalModel:
    """A chat model on this machine. Its weights are loaded only if there is something to ask."""

    is_seeded = True

    def __init__(self, name: str, device: str | None, batch_size: int) -> None:
        self.name, self._device, self._batch_size = name, device, batch_size
        self.identity = model_recipe(name)

    def replies(self, requests: Sequence[Request]) -> Iterator[Answered]:
        with needs_extra("precompute", f"The language model {self.name}"):
            from cbm_jax.precompute.proposals.torch_models import ChatModel
        model = ChatModel(self.name, self._device)
        # A batch lasts as long as its longest reply, so like questions go together.
        requests = sorted(requests, key=lambda request: request.messages[0]["content"])
        for start in range(0, len(requests), self._batch_size):
            batch = requests[start : start + self._batch_size]
            yield list(zip(batch, model.complete(batch), strict=True))
