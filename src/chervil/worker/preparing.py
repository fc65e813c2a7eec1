"""What a worker does before it has any parts: its first signals, in Celery's order."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from chervil import signals
from chervil.running.mishaps import Node
from chervil.worker.config import Flags, WorkerConfig, configure, node_name
from chervil.worker.logs import set_up_logging

if TYPE_CHECKING:
    from chervil.app import Chervil


def prepare(app: Chervil, flags: Flags) -> WorkerConfig:
    if flags.accept_store_risks:  # for the jobs that its tasks send, too
        app.conf.override({"store_accept_risks": True})
        app.close()
    app.import_tasks()
    app.finalize()
    name = node_name(flags.hostname)
    signals.celeryd_init.send_or_raise(
        name, instance=Node(app, name, os.getpid()), conf=app.conf, options=asdict(flags)
    )
    config = configure(app, flags)
    if not config.is_green:
        signals.worker_init.send_or_raise(config.node(app))
    set_up_logging(app.conf, flags.loglevel)
    signals.celeryd_after_setup.send_or_raise(name, instance=config.node(app), conf=app.conf)
    return configure(app, flags)  # again, since receivers may have changed settings or added tasks
