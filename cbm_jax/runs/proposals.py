"""From class names to a concept file."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Group
from rich.table import Table
from rich.text import Text

from cbm_jax.data.names import readable_class_name
from cbm_jax.drawing import plain_table
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.extras import needs_extra
from cbm_jax.io import tfds
from cbm_jax.io.columns import TableSettings
from cbm_jax.io.concepts import read_names
from cbm_jax.io.download import cache_folder
from cbm_jax.io.files import sha256, write_json, write_text
from cbm_jax.io.image_tables import lists_images
from cbm_jax.io.store.sources import open_images
from cbm_jax.precompute.proposals.asking import (
    DEFAULT_MODEL,
    QUESTIONS,
    LanguageModel,
    LocalModel,
    Request,
    ask,
    conversation,
)
from cbm_jax.precompute.proposals.filters import Drop, Proposal, Reason
from cbm_jax.precompute.proposals.replies import read_reply

_CODE = re.compile(r"[A-Za-z]?\d+")


def class_names(source: Path, subject: str | None) -> list[str]:
    """The class names in a list or a set of images, spelt as `cbm run` will look for them."""
    table = TableSettings(group=False)  # nothing is held out here
    has_images = (
        source.is_dir() or str(source).startswith(tfds.PREFIX) or lists_images(source, table)
    )
    names = open_images(str(source), settings=table).classes if has_images else read_names(source)
    if all(map(_CODE.fullmatch, names)) and not subject:
        raise CbmError(
            f"The classes of {source} look like codes ({some(names, 3)}), which tell a language "
            "model nothing. Give a file of their names, or say what they are with --subject."
        )
    return list(dict.fromkeys(names))


def language_model(
    name: str | None, endpoint: str | None, device: str | None, timeout: float, parallel: int
) -> LanguageModel:
    if endpoint is None:
        return LocalModel(name or DEFAULT_MODEL, device, parallel)
    if not name:
        raise CbmError("--endpoint needs --model: the name that the server has for it.")
    with needs_extra("endpoint", "--endpoint"):
        from cbm_jax.precompute.proposals.endpoint import Endpoint
    return Endpoint(endpoint, name, timeout, parallel)


def requests_for(
    classes: Sequence[str], questions: str, subject: str | None, samples: int, max_tokens: int
) -> list[tuple[str, Request]]:
    """Every request for the model, with its class. `questions` are separated by commas."""
    kinds = list(dict.fromkeys(kind.strip() for kind in questions.split(",")))
    if unknown := [kind for kind in kinds if kind not in QUESTIONS]:
        raise CbmError(f"--questions takes any of {','.join(QUESTIONS)}, not {some(unknown)}.")
    return [
        (name, Request(conversation(kind, readable_class_name(name), subject), sample, max_tokens))
        for name in classes
        for kind in kinds
        for sample in range(samples)
    ]


def gather(model: LanguageModel, requests: Sequence[tuple[str, Request]]) -> Proposal:
    """What the model lists for each class, before any filter."""
    replies = ask(model, [request for _, request in requests])
    lists: dict[str, list[str]] = {name: [] for name, _ in requests}
    dropped, listless = [], []
    for (name, _), reply in zip(requests, replies, strict=True):
        items = read_reply(reply)
        lists[name] += items.concepts
        dropped += [Drop(line, Reason.PROSE) for line in items.prose]
        dropped += [Drop(line, Reason.CUT_OFF) for line in items.unfinished]
        if not items.concepts:
            listless.append(name)
    total = f"of {len(replies):,} replies"
    if cut_off := sum(reply.cut_off for reply in replies):
        warn(f"Cut off: {cut_off:,} {total}. Raise --max-tokens to get the rest.")
    if listless:
        warn(f"No list in {len(listless):,} {total}, about {some(dict.fromkeys(listless))}.")
    return Proposal(lists, list(dict.fromkeys(dropped)))


def require_free(out: Path, overwrite: bool) -> None:
    if out.is_dir() or out.suffix.lower() != ".json":
        raise CbmError(f"--out takes a file that ends in .json, which {out} is not.")
    if out.exists() and not overwrite:
        raise CbmError(f"{out} exists. Name another --out, or give --overwrite.")
    if out.exists() and not _receipt(out).exists():
        raise CbmError(
            f"{out} was edited, or was not proposed on this machine, so it is not replaced. Name "
            "another --out, or remove it."
        )


def save(lists: Mapping[str, Sequence[str]], out: Path, overwrite: bool) -> None:
    fix = "raise --samples, loosen the filters or name another --model"
    if not any(lists.values()):
        raise CbmError(f"No concept is left, so {out} was not written. To get some, {fix}.")
    require_free(out, overwrite)  # the asking may have taken hours
    write_json(out, lists)
    write_text(_receipt(out), "")
    if bare := [name for name, listed in lists.items() if not listed]:
        warn(f"{out} has no concept for {some(bare)}, which `cbm run` needs. Add some, or {fix}.")


def _receipt(file: Path) -> Path:
    """An empty file in the cache, which says that this command wrote just that content."""
    return cache_folder() / "proposed" / sha256(file)


def proposal_tables(proposal: Proposal) -> Group:
    """Everything that was dropped, and then the counts, which a long list cannot scroll away."""
    parts: list[Table | Text] = []
    counts = plain_table("outcome", "texts")
    for reason in Reason:
        drops = [drop for drop in proposal.dropped if drop.reason is reason]
        counts.add_row(reason.value, f"{len(drops):,}")
        if drops:
            parts += [_drops_table(reason, drops), Text()]
    kept = {concept for listed in proposal.lists.values() for concept in listed}
    counts.add_row("kept", f"{len(kept):,}", style="bold")
    return Group(*parts, counts)


def _drops_table(reason: Reason, drops: list[Drop]) -> Table:
    table = plain_table(f"Dropped: {reason.value}", *(["like", "similarity"] * bool(drops[0].like)))
    for drop in sorted(drops, key=lambda drop: -(drop.similarity or 0)):
        likeness = [drop.like, f"{drop.similarity:.3f}"] if drop.like else []
        table.add_row(*map(Text, [drop.text, *likeness]))
    return table
