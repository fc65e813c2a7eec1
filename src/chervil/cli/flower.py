"""`chervil flower`: the real Flower, on a Celery app that has this app's settings and task names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from chervil.app import Chervil
from chervil.cli.target import Target
from chervil.codec.extras import require
from chervil.control.signing import SEAL, SignedCommand
from chervil.protocol.control import Command
from chervil.settings.table import ROWS

_ROUTING = ("queue", "exchange", "routing_key", "priority")


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
@click.pass_obj
def flower(target: Target, /, words: tuple[str, ...]) -> None:
    """Run Flower on the app's broker. The options are Flower's own."""
    if "chervil.as_celery" in sys.modules:
        raise click.ClickException("Flower needs Celery itself. Run `celery flower`, without as_celery.")
    app = target.app_with_tasks()
    if not app.conf.broker_url:
        raise click.ClickException(
            "Flower watches a Celery broker, and this app has none. Use: chervil dashboard"
        )
    require("flower", "Flower", "flower")
    _stand_in(app).start(["flower", *words])


def _stand_in(app: Chervil) -> Any:
    twin = require("celery", "Flower", "flower").Celery(app.main or app.module, fixups=[])
    twin.conf.update({name: value for name, value in app.conf.items() if name in ROWS and value is not None})
    twin.conf.update(imports=(), include=(), beat_schedule={}, task_annotations=None)
    twin.set_default()
    twin.control.mailbox.serializer = "json"
    if app.conf.signing_keys or app.conf.encryption_keys:
        twin.control.broadcast = partial(_broadcast_signed, app, twin.control.broadcast)
    for name, task in app.tasks.items():  # Flower limits and sends only the tasks that it knows
        routing = {option: getattr(task, option) for option in _ROUTING if task.overrides(option)}
        twin.task(name=name, **routing)(_runs_on_workers)
    return twin


def _broadcast_signed(
    app: Chervil,
    broadcast: Callable[..., Any],
    command: str,
    arguments: dict[str, Any] | None = None,
    destination: list[str] | None = None,
    **options: Any,
) -> Any:
    reach = list(destination or ()) or None, options.get("pattern"), options.get("matcher")
    signed = SignedCommand(app, Command(command, arguments, *reach))
    replies = broadcast(command, {**(arguments or {}), SEAL: signed.command.seal}, destination, **options)
    return replies and [signed.open(reply) for reply in replies]


def _runs_on_workers(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("Flower's process only sends tasks.")
