"""The options that an operator's commands share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import click

from chervil.store.records import State

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
queue_option = click.option("-Q", "--queue", help="Only this queue.")


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


# Named as the fields of `operations.Filter`.
filter_options = together(
    queue_option,
    click.option(
        "--state",
        type=click.Choice([state.value for state in State], case_sensitive=False),
        help="Only in this state.",
    ),
    click.option("--name", help="Only this task or job name."),
    click.option("--tag", help="Only with this tag."),
    click.option("--error", help="Only this type of error, or a line of `chervil dead`."),
    click.option("--error-group", metavar="ID", help="Only this group of `chervil dead`."),
    click.option("--search", "text", help="Only with this text in the id, name, arguments or error."),
)


def split_names(*lists: str | None) -> list[str]:
    """From options that each take A,B."""
    return [name for names in lists for part in (names or "").split(",") if (name := part.strip())]


def confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise click.UsageError(f"{question} There is no terminal to ask on, so pass --yes.")
    click.confirm(question, abort=True, err=True)
