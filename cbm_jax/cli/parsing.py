"""What every command does with its arguments: it refuses repeats, opens URLs, and names them."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from cbm_jax.errors import CbmError
from cbm_jax.io import remote
from cbm_jax.runs.claims import handling_sigterm

# The parameters that name a store, a run or a folder of results.
_MAY_BE_URLS = ("store", "out", "run", "shifted", "figures", "folder")
# Config keys that have no option of their own, and are given with --set.
_SET_ONLY = ("class_attributes", "pixel_bits", "truth_majority", "validation_share")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _check_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with handling_sigterm(), remote.uploading():
            for name in _MAY_BE_URLS:
                if (value := ctx.params.get(name)) and remote.is_url(value):
                    ctx.params[name] = remote.local_copy(value)
            return super().invoke(ctx)


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _check_repeats(self, ctx, args)
        return super().parse_args(ctx, args)


def _check_repeats(command: TyperCommand | TyperGroup, ctx: Any, args: list[str]) -> None:
    """The parser would keep the last value, and say nothing of the others."""
    _, _, in_order = command.make_parser(ctx).parse_args(list(args))
    for option, count in Counter(in_order).items():
        if count == 1 or not isinstance(option, TyperOption) or option.multiple:
            continue
        if option.is_flag and not option.secondary_opts:  # every mention says the same
            continue
        name = " or ".join([option.opts[0], *option.secondary_opts])
        raise CbmError(f"{name} is given {count} times, and takes one value. Keep one.")


def as_flag(name: str, value: object) -> str:
    """`out` as `--out`, `overwrite=True` as `--overwrite`, a dotted key as `--set KEY=VALUE`."""
    if "." in name or name in _SET_ONLY:
        text = str(value).lower() if isinstance(value, bool) else value
        return name if value is None else f"--set {name}={text}"
    flag = name.replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    return f"--{flag}" if value is None or value is True else f"--{flag} {value}"
