"""Options that several commands share. They arrive as keywords of the same name in the library."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from hlotool.machine.options import MachineOptions, ModelOptions, Option, options_of

_Command = TypeVar("_Command", bound=Callable[..., Any])


def flags(options: Mapping[str, Option]) -> Callable[[_Command], _Command]:
    """A flag for each keyword."""

    def decorate(command: _Command) -> _Command:
        for keyword, option in reversed(list(options.items())):
            name = keyword.removesuffix("s") if option.is_mapping else keyword
            command = click.option(
                f"--{name.replace('_', '-')}",
                keyword,
                metavar=option.metavar,
                help=option.help,
                multiple=option.is_mapping,
                callback=_reader(option),
            )(command)
        return command

    return decorate


def _reader(option: Option) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def read(_: click.Context, __: click.Parameter, given: Any) -> Any:
        try:
            if option.is_mapping:
                pairs = (text.split("=", 1) for text in given)
                return {name.strip(): option.read(value.strip()) for name, value in pairs}
            return option.default if given is None else option.read(given)
        except ValueError:
            typed = " ".join(given) if option.is_mapping else given
            raise click.BadParameter(f"can't read {typed!r} as {option.metavar}. {option.help}") from None

    return read


machine_options = flags(options_of(MachineOptions))
model_options = flags(options_of(ModelOptions))
dump_argument = click.argument("dump", metavar="DUMP")
module_option = click.option(
    "--module", "choice", metavar="NAME|N", help="Which module, where DUMP holds several."
)
