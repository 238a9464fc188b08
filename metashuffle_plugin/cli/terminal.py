"""What the commands share: how they print, and how they end on bad input."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import msgspec
import typer
from typer import Option
from typer.core import TyperGroup

from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.plain_text import printable

AsJson = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]

# Typer exports only this subclass of the error that its parser raises.
_UsageError: Any = typer.BadParameter.__base__


class Commands(TyperGroup):
    """Bad input ends with one line and status 2, whether the parser finds it or a command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:
            return super().parse_args(ctx, args)  # Shows the help.
        ctx.meta["as_json"] = "--json" in args
        with _refusing(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _refusing(ctx):
            return super().invoke(ctx)


@contextmanager
def _refusing(ctx: Any) -> Iterator[None]:
    try:
        yield
    except (InputError, _UsageError) as error:
        line = str(error)
        if isinstance(error, _UsageError):
            line = f"{error.format_message().removesuffix('.')}; see --help"
        say(f"error: {line}")
        if ctx.meta["as_json"] and not sys.stdout.closed:
            print_json({"error": printable(line)})
        raise typer.Exit(2) from None


@contextmanager
def printing() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # The reader has had enough, and Typer ends quietly.
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Or Python would try again as it exits.
        raise InputError(f"cannot print the result: {error.strerror}; send it elsewhere") from None


def say(line: str) -> None:
    typer.echo(printable(line), err=True)


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=1))
