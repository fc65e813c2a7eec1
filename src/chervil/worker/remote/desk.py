"""Puts the commands, their listeners and the events together."""

from __future__ import annotations

import inspect
import logging
import selectors
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from chervil.client import roster
from chervil.control.mailbox import StoreMailbox
from chervil.control.signing import CommandGuard
from chervil.exceptions import ChervilError, InvalidOption
from chervil.protocol.control import Clock, Command, Reply
from chervil.protocol.events import shown
from chervil.worker.leasing.upkeep import describer
from chervil.worker.remote.listening import BrokerListener, StoreListener
from chervil.worker.remote.parts import Parts
from chervil.worker.remote.questions import Questions
from chervil.worker.remote.reporting import Reporter
from chervil.worker.remote.revoking import Revocations
from chervil.worker.remote.steering import Steering

log = logging.getLogger("chervil.worker")


class Desk:
    def __init__(self, name: str, guard: CommandGuard, *tables: object) -> None:
        self._name = name
        self._guard = guard
        self._commands: dict[str, Callable[..., Any]] = {
            method: getattr(table, method) for table in tables for method in dir(table) if method[0] != "_"
        }

    def obey(self, command: Command) -> Reply | None:
        if not command.is_for(self._name):
            return None
        command_id = None
        try:
            command, command_id = self._guard.admit(command)
            if not command.is_for(self._name):
                return None
            return self._guard.reply(
                self._name, self._call(command.method, command.arguments or {}), command_id
            )
        except Exception as error:
            is_ours = isinstance(error, ChervilError)
            reason = shown(str(error) if is_ours else repr(error))
            log.warning("The command %.80r was refused: %s", command.method, reason, exc_info=not is_ours)
            return self._guard.reply(self._name, {"error": reason}, command_id)

    def _call(self, method: str, arguments: dict[str, Any]) -> Any:
        if method not in self._commands:
            raise InvalidOption(
                f"There is no command {method!r:.80}. There are: {', '.join(sorted(self._commands))}."
            )
        try:
            inspect.signature(self._commands[method]).bind(**arguments)
        except TypeError as error:
            raise InvalidOption(f"{method} cannot take these arguments: {error}.") from None
        return self._commands[method](**arguments)


@contextmanager
def open_desk(parts: Parts, selector: selectors.BaseSelector) -> Iterator[None]:
    """From when this is entered, no command is missed. Those that need the loop wait for it to start."""
    client, conf, config, info = parts.app.client, parts.app.conf, parts.config, parts.info
    broker = client.broker

    def announce() -> None:
        if feed := parts.store_feed:
            roster.announce(client.store, describer(info, feed)(), config.lease)

    with ExitStack() as stack:
        parts.take_errands_on(selector)
        clock, revocations, reporter = broker.clock if broker else Clock(), Revocations(parts), None
        if broker and broker.events:
            reporter = stack.enter_context(closing(Reporter(parts, broker.events)))
            reporter.switch(bool(conf.worker_send_task_events))
        tables = Questions(parts, clock, revocations), Steering(parts, clock, revocations, reporter, announce)
        obey, mailbox = Desk(config.name, CommandGuard(parts.app), *tables).obey, broker and broker.mailbox
        if conf.worker_enable_remote_control:
            if feed := parts.store_feed:
                listener = StoreListener(StoreMailbox(client.store), obey, config.lease, bool(mailbox))
                feed.on_hints.append(stack.enter_context(closing(listener)).hear)
                info.obeys, info.hears_broker = True, bool(mailbox)
                announce()
            if mailbox:
                stack.callback(
                    BrokerListener(parts.app, mailbox, obey, config.name, revocations, config.mingles).close
                )
        yield
