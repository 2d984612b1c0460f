"""Several labels an image: a column for each label, or cells such as `Rust|Mould`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbm_jax import progress
from cbm_jax.data.names import Spellings, label_key, tidy
from cbm_jax.data.splits import SPLITS, rarest_label
from cbm_jax.errors import CbmError, argument, some, warn
from cbm_jax.io.columns import MISSING, Cells, Columns, resolve_flags
from cbm_jax.io.listing import Found, Listing, assign_splits, by_split, renamed, sorted_classes

_SEPARATORS = "|;,+/& "


def arrange(
    found: Sequence[Found],
    label_columns: list[list[Cells]],
    columns: Columns,
    class_names: list[str] | None,
    source: object,
) -> tuple[Listing, np.ndarray]:
    """Like `listing.arrange`, and the targets in that order. `label_columns` are each table's."""
    if columns.separator:
        names, targets = _from_joined_cells(found, columns.separator, source)
    else:
        names = [tidy(column.name) for column in label_columns[0]]
        fix = "Write 1, 0, or -1 where it is uncertain."
        flags = [np.stack([c.flags(fix) for c in table], axis=1) for table in label_columns]
        targets = resolve_flags(np.concatenate(flags), columns, source, beside_zero="missing")
    if unknown := int((targets == MISSING).sum()):
        progress.say(
            f"{unknown:,} of {targets.size:,} labels are blank or uncertain, and count as missing. "
            "table.blank and table.uncertain say otherwise."
        )
    strata = rarest_label(targets == 1)
    splits = assign_splits(found, strata, source)
    _require_both_values(targets[splits == SPLITS.index("train")], names, source)
    listing = by_split(found, strata, splits, renamed(names, class_names, source))
    return listing, targets[np.argsort(splits, kind="stable")]


def warn_of_joined_labels(classes: list[str], source: Path) -> None:
    """Warn of classes that look like several: `A|B`, or `A, B` where A and B are classes too."""
    keys = set(map(label_key, classes))
    for separator in _SEPARATORS:
        joined = [name for name in classes if separator in name]
        if separator != "|":
            joined = [n for n in joined if keys.issuperset(map(label_key, n.split(separator)))]
        if joined:
            setting = argument("table.separator", f"'{separator}'")
            warn(
                f"Each of {some(joined, 3)} in {source.name} is taken as one class. For several "
                f"labels an image, pass {setting}."
            )
            return


def _from_joined_cells(
    found: Sequence[Found], separator: str, source: object
) -> tuple[list[str], np.ndarray]:
    """Targets from cells such as `A|B`. An image lacks every label that its cell does not name."""
    spellings = Spellings(label_key)
    parts = (filter(None, map(tidy, image.label.split(separator))) for image in found)
    labels = [[spellings.first(name) for name in names] for names in parts]
    spellings.report("label", Path(str(source)))
    if not (names := sorted_classes(spellings.kept.values())):
        raise CbmError(f"{source} gives no image a label. Check table.label.")
    column = {name: at for at, name in enumerate(names)}
    targets = np.zeros((len(found), len(names)), np.int8)
    for row, present in zip(targets, labels, strict=True):
        row[[column[name] for name in present]] = 1
    return names, targets


def _require_both_values(targets: np.ndarray, names: list[str], source: object) -> None:
    for value, what, fix in (
        (1, "has", "Add some, or leave the label out"),
        (0, "is known to lack", "If a blank means absent, set table.blank=absent"),
    ):
        if odd := [names[at] for at in np.flatnonzero(~(targets == value).any(axis=0))]:
            raise CbmError(f"No training image of {source} {what} {some(odd)}. {fix}.")
