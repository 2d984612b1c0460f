"""When two spellings name one concept or one class."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from cbm_jax.errors import CbmError, some, warn

_MARKS = r"""[-_,.;:!?()/'"‘’“”–—]"""
_SIGNS = r"""
    (?<=[\w)]) - (?![\w-])      # HER2-, CD4-/CD8-
  | (?<![\w-]) - (?=\.?\d|\)|$) # -5 degrees, HER2 (-), HER2 -
"""
_IN_NUMBERS = r"""
    (?<=\d) [-.,:/] (?=\d)      # 1.5, 1-5, 1:5, 1/5
  | (?<=\d[ ]) - (?=[ ]\d)      # 1 - 5
  | (?<!\w) \. (?=\d)           # .5
  | (?<=\d) ['"]                # feet and inches
"""
_CLASS_PUNCTUATION = re.compile(f"({_SIGNS}) | {_MARKS}", re.VERBOSE)
_CONCEPT_PUNCTUATION = re.compile(f"({_SIGNS} | {_IN_NUMBERS}) | {_MARKS}", re.VERBOSE)
_TYPOGRAPHY = str.maketrans("–−‐‑’”", "----'\"")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_INVISIBLE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~] | \x1b\][^\x07\x1b]*(?:\x07|\x1b\\)"  # a terminal's escapes
    r"| (?!\s)[\x00-\x1f\x7f-\x9f] | [\ufeff\u200b\u202a-\u202e]",
    re.VERBOSE,
)
_ARTICLE = re.compile(r"^(?:an?|the) (?![-+]\)?$)")
_NUMBER_PREFIX = re.compile(r"^\d+[._ -]+(?=\D)")
_CODE_SUFFIX = re.compile(r" \(#.+\)$")  # as `name_codes` tells two classes of one name apart
_MOST_NAMED = 5


class Spellings:
    """Gives each name the first spelling that was seen with the same `key`."""

    def __init__(self, key: Callable[[str], str]) -> None:
        self._key = key
        self.kept: dict[str, str] = {}  # by key
        self.merged: dict[str, str] = {}  # by the spelling that was replaced

    def first(self, name: str) -> str:
        if (kept := self.kept.setdefault(self._key(name), name)) != name:
            self.merged[name] = kept
        return kept

    def report(self, what: str, source: Path) -> None:
        if changes := [f"{name} → {kept}" for name, kept in self.merged.items()]:
            warn(f"Merged spellings of one {what} in {source.name}: {some(changes, 3)}.")


def tidy(text: str) -> str:
    """The name with single spaces, composed accents, and no escapes or invisible characters."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def readable_class_name(name: str) -> str:
    """`001.Black_footed_Albatross` or `crane (#n02012849)` as a prompt would spell it."""
    return tidy(_NUMBER_PREFIX.sub("", _CODE_SUFFIX.sub("", name)).replace("_", " "))


def name_codes(codes: Sequence[str], names: Sequence[str]) -> list[str]:
    """The name of each class, given its code (its folder or label) and a list of as many names.

    Names go by position, unless they are the codes themselves in another order. Classes that
    would have one name keep their codes too: `crane (#n02012849)` and `crane (#n03126707)`.
    """
    position = {_matching_key(code): at for at, code in enumerate(codes) if not code.isdecimal()}
    keys = list(map(_matching_key, names))
    pairs = zip(codes, names, keys, strict=True)
    if moved := [
        name for code, name, key in pairs if key in position and key != _matching_key(code)
    ]:
        if sorted(keys) != sorted(position):
            raise CbmError(
                f"The class names give {some(moved, 3)} to another class than the one that is "
                f"called so. List a name for each of {some(codes)}, in that order."
            )
        names = sorted(names, key=lambda name: position[_matching_key(name)])
    counts = Counter(names)
    return [n if counts[n] == 1 else f"{n} (#{code})" for code, n in zip(codes, names, strict=True)]


def concept_key(concept: str) -> str:
    """Equal for spellings that differ in case, a leading article or punctuation.

    Signs and the marks within numbers carry meaning, so `HER2-` is not `HER2`, nor `1.5` `1-5`.
    """
    # The article goes first: the A of "A-line skirt" is not one.
    return _fold(_ARTICLE.sub("", concept.casefold()), _CONCEPT_PUNCTUATION)


def class_key(name: str) -> str:
    """Equal for class names that differ in case or punctuation, other than a sign."""
    return _fold(name.casefold(), _CLASS_PUNCTUATION)


def label_key(name: str) -> str:
    """Equal for labels that differ only in case, underscores or a final full stop or comma."""
    words = name.translate(_FULL_WIDTH).casefold().replace("_", " ").split()
    return " ".join(words).rstrip(".,; ") or name


def match_classes(
    names: Sequence[str], keys: list[str], source: str = "the concept file"
) -> list[str]:
    """For each name its key in `source`: the same text, else the only one that is alike."""
    exact, alike = set(keys), defaultdict(list)
    for key in keys:
        alike[_matching_key(key)].append(key)
    matches, missing = [], []
    for name in names:
        same = [text for text in (name, _CODE_SUFFIX.sub("", name)) if text in exact]
        found = same[:1] or alike.get(_matching_key(name), [])
        if len(found) > 1:
            raise CbmError(
                f"Class {name!r} could be any of {some(found)} in {source}. "
                "Spell one of them exactly as the folder does."
            )
        matches += found
        if not found:
            missing.append(name)
    if missing:
        named = ", ".join(_with_nearest(name, alike) for name in missing[:_MOST_NAMED])
        raise CbmError(
            f"There is no list for {len(missing):,} of the images' classes in {source}: {named}. "
            "Add the lists, or rename the folders to match."
        )
    owner: dict[str, str] = {}
    for name, key in zip(names, matches, strict=True):
        # 134.crane and 517.crane may share the list of "crane", but not that of "134 crane".
        name = _CODE_SUFFIX.sub("", name)
        if (other := owner.setdefault(key, name)) != name and _NUMBER_PREFIX.match(key):
            raise CbmError(f"Classes {other!r} and {name!r} both match {key!r}. List each by name.")
    return matches


def _matching_key(name: str) -> str:
    return class_key(readable_class_name(name))


def _with_nearest(name: str, alike: dict[str, list[str]]) -> str:
    close = [alike[key][0] for key in difflib.get_close_matches(_matching_key(name), alike, n=2)]
    return f"{name!r} (did you mean {some(close)}?)" if close else repr(name)


def _fold(text: str, punctuation: re.Pattern[str]) -> str:
    """Punctuation becomes a space, except what the pattern's first group keeps."""
    spaced = punctuation.sub(
        lambda mark: f" {mark[1] or ''} ", text.translate(_FULL_WIDTH).translate(_TYPOGRAPHY)
    )
    return " ".join(spaced.replace("+", " + ").split()) or text
