"""What every command does with its arguments: it checks for repeats, and opens URLs."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from cbm_jax.errors import CbmError, warn
from cbm_jax.io import remote
from cbm_jax.runs import termination

# The parameters that name a store, a run or a folder of results.
_MAY_BE_URLS = ("store", "out", "run", "shifted", "figures", "folder")
_DATA_OPTIONS = (
    *("--images", "--concepts", "--class-names", "--truth", "--places", "--annotations"),
    *("--store", "--shifted"),
)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _check_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with termination.handled(), remote.uploading():
            for name in _MAY_BE_URLS:
                if (value := ctx.params.get(name)) and remote.is_url(value):
                    ctx.params[name] = remote.local_copy(value)
            return super().invoke(ctx)


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _check_repeats(self, ctx, args)
        return super().parse_args(ctx, args)


def _check_repeats(command: TyperCommand | TyperGroup, ctx: Any, args: list[str]) -> None:
    """The parser would keep the last value, and say nothing of the others.

    For data that loses some, so it is refused. Scripts override a setting that way on purpose.
    """
    _, _, in_order = command.make_parser(ctx).parse_args(list(args))
    for option, count in Counter(in_order).items():
        if count == 1 or not isinstance(option, TyperOption) or option.multiple:
            continue
        if option.is_flag and not option.secondary_opts:  # every mention says the same
            continue
        name = " or ".join([option.opts[0], *option.secondary_opts])
        if option.metavar == "ARRAY" or name in _DATA_OPTIONS:
            raise CbmError(f"{name} is given {count} times, and takes one value. Keep one.")
        warn(f"{name} is given {count} times, and takes one value. The last is used.")
