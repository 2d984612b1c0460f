"""Putting requests to a language model, each at most once."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from cbm_jax.data.origin import Json
from cbm_jax.errors import warn
from cbm_jax.io.download import cache_folder
from cbm_jax.io.files import write_json
from cbm_jax.precompute.proposals.prompts import Messages
from cbm_jax.precompute.proposals.replies import Reply
from cbm_jax.progress import track

TEMPERATURE = 0.7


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

    def replies(self, requests: Sequence[Request]) -> Iterator[Answered]:
        """Yield the replies in any order, each batch as soon as it is there."""


def ask(model: LanguageModel, requests: Sequence[Request]) -> list[Reply]:
    """A reply to each request. Each is kept as it arrives, so a failure loses none."""
    folder = cache_folder() / "replies"

    def file_of(request: Request) -> Path:
        return folder / f"{request.digest(model.identity)}.json"

    files = list(map(file_of, requests))
    distinct = dict(zip(files, requests, strict=True))
    known = {file: reply for file in distinct if (reply := _recall(file))}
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
