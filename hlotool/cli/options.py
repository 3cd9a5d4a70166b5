"""Options that several commands share. They arrive as keywords of the same name in the library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from hlotool.hlo.errors import HloError
from hlotool.machine.options import MachineOptions, ModelOptions, Option, options_of

_Command = TypeVar("_Command", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    return lambda command: functools.reduce(lambda inner, add: add(inner), reversed(decorators), command)


def flags(options: Mapping[str, Option]) -> Callable[[_Command], _Command]:
    """A flag for each keyword."""
    return together(*(_flag(keyword, option) for keyword, option in options.items()))


def _flag(keyword: str, option: Option) -> Callable[[Any], Any]:
    def read(_: click.Context, __: click.Parameter, given: Any) -> Any:
        if option.is_list:
            given = ",".join(text.strip(", ") for text in given) if given else None
        try:
            if option.read_all:
                return option.read_all(given) or option.default
            if option.is_mapping:
                pairs = (text.split("=", 1) for text in given)
                return {name.strip(): option.read(value.strip()) for name, value in pairs}
            return option.default if given is None else option.read(given)
        except HloError as error:
            raise click.BadParameter(f"{error.message}. {error.hint}") from None
        except ValueError:
            typed = " ".join(given) if option.is_mapping else given
            raise click.BadParameter(f"can't read {typed!r} as {option.metavar}. {option.help}") from None

    name = (keyword.removesuffix("s") if option.is_mapping else keyword).replace("_", "-")
    return click.option(
        f"--{name}",
        keyword,
        metavar=option.metavar,
        help=option.help,
        multiple=option.is_mapping or option.is_list,
        callback=read,
    )


machine_options = flags(options_of(MachineOptions))
model_options = flags(options_of(ModelOptions))
as_is_option = click.option(
    "--as-is", is_flag=True, help="Time an uncompiled module as written, with no predicted compiler."
)
script_options = together(
    click.argument("args", nargs=-1, metavar="[-- ARGS...]"),
    click.option(
        "-m", "as_module", is_flag=True, help="SCRIPT is a module, as in `python -m package.module`."
    ),
)
script_arguments = together(click.argument("script", metavar="SCRIPT.py"), script_options)


def format_option(*others: str, help: str = "") -> Callable[[Callable[..., None]], Any]:
    """--format, which the name given to -o otherwise chooses."""
    named = ["json", "html"] if "html" in others else ["json"]

    def add(command: Callable[..., None]) -> Any:
        @click.option(
            "--format",
            "form",
            type=click.Choice(["text", "json", *others]),
            help=f"{help} The default is text, unless -o ends in .{' or .'.join(named)}.".strip(),
        )
        @functools.wraps(command)
        def formatted(form: str | None, **parameters: Any) -> None:
            ending = parameters["output"].suffix.lower()[1:] if parameters["output"] else ""
            ending = "html" if ending == "htm" else ending
            command(form=form or (ending if ending in named else "text"), **parameters)

        return formatted

    return add


class ScriptCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            advice = "The script's own arguments go after `--`."
            raise click.UsageError(f"{error.format_message()}\n{advice}", ctx) from None
