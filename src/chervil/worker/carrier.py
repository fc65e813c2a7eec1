"""Takes the app into a process that the nursery starts."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import TYPE_CHECKING, Any

from chervil.app.loading import load_app
from chervil.exceptions import ChervilError
from chervil.worker.config import WorkerConfig
from chervil.worker.logs import set_up_logging

if TYPE_CHECKING:
    from chervil.app import Chervil

log = logging.getLogger("chervil.worker")


@contextmanager
def exiting_on_failure() -> Iterator[None]:
    """Ends a process whose start fails, even if a receiver has left a thread that would keep it alive."""
    try:
        yield
    except BaseException as error:
        try:
            log.error("This process cannot start: %s", error, exc_info=not isinstance(error, ChervilError))
        finally:
            os._exit(1)


class AppCarrier:
    """A forked child inherits the app. A spawned one is sent only its name, and loads it again."""

    def __init__(self, app: Chervil, app_name: str, config: WorkerConfig) -> None:
        self._app: Chervil | None = app
        self._app_name = app_name
        self._config = config
        self._overrides = app.conf.overrides

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_app": None}

    def load(self) -> Chervil:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # a task's prints show at once, also through a pipe
        app = self._app
        if app is None:
            app = load_app(self._app_name)
            app.conf.override(self._overrides)
            app.import_tasks()
            app.finalize()
            set_up_logging(app.conf, self._config.loglevel)
        app.set_current()
        return app
