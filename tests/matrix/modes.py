"""The columns of the matrix: each way to run a job, and what a row uses to drive it."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from chervil import Worker
from chervil.contrib.testing import Sandbox


@dataclass(frozen=True)
class Mode:
    source: str  # a store, or a broker
    runner: str  # a pool of `chervil worker`, or "Worker", "eager" or "sandbox"
    app_class: str = "Chervil"

    def __str__(self):
        return f"{self.source}.{self.runner}.{self.app_class}"

    @property
    def is_broker(self):
        return self.source.endswith("_broker")

    @property
    def is_green(self):
        return self.runner in ("gevent", "eventlet")

    @property
    def is_eager(self):
        return self.runner == "eager"

    @property
    def is_sandbox(self):
        return self.runner == "sandbox"

    @property
    def slots(self):
        return 1 if self.runner == "solo" else 2

    @property
    def has_pool(self):
        return self.runner not in ("Worker", "eager", "sandbox")


MODES = [
    Mode("sqlite", "prefork"),
    Mode("redis", "prefork", "Celery"),
    Mode("postgres", "prefork"),
    Mode("postgres", "threads", "Celery"),
    Mode("sqlite", "solo", "Celery"),
    Mode("postgres", "gevent"),
    Mode("redis", "eventlet"),
    Mode("postgres", "eventlet"),
    Mode("redis_broker", "prefork", "Celery"),
    Mode("redis_broker", "gevent"),
    Mode("rabbitmq_broker", "prefork", "Celery"),
    Mode("rabbitmq_broker", "threads"),
    Mode("sqlite", "Worker"),
    Mode("redis", "Worker"),
    Mode("postgres", "Worker"),
    Mode("sqlite", "eager"),
    Mode("sqlite", "eager", "Celery"),
    Mode("sqlite", "sandbox"),
    Mode("sqlite", "sandbox", "Celery"),
]


def settings_of(mode, folder, fixture):
    """Names of its own keep the mode apart from other tests on the same servers."""
    name = f"matrix_{uuid.uuid4().hex[:10]}"
    settings = {
        "app_class": mode.app_class,
        "task_default_queue": name,
        "task_always_eager": mode.is_eager,
        "worker_lease": 15,
    }
    if mode.is_broker:
        broker = fixture("rabbit" if mode.source == "rabbitmq_broker" else "redis_server")
        servers = {"broker": broker.url, "backend": fixture("redis_server").url}
        return (
            settings | servers | {"store_url": None, "control_exchange": name, "event_exchange": f"{name}_ev"}
        )
    if mode.source == "sqlite":
        url = f"sqlite:///{folder / name}.db"
    else:
        url = f"{fixture(f'{mode.source}_server').url}?prefix={name}"
    return settings | {"store_url": url, "result_needs_backend": False}


@contextmanager
def running(mode, project, module):
    """Starts what runs the mode's jobs. Gives the sandbox, if that is one."""
    app = module.app
    if mode.is_sandbox:
        with Sandbox(app) as sandbox:
            yield sandbox
    elif mode.runner == "Worker":
        with (
            Worker(
                [app.queue("sync"), app.queue(app.conf.task_default_queue)],
                module.handle,
                concurrency=mode.slots,
            ),
            Worker(app.queue("async"), module.handle_async, concurrency=mode.slots),
        ):
            yield None
    else:
        if mode.has_pool:
            queues = [app.conf.task_default_queue, *(() if mode.is_broker else module.HANDLERS)]
            project.worker(
                "-P", mode.runner, "-c", mode.slots, "-Q", ",".join(queues), "--without-mingle", OBSERVED="1"
            )
        yield None


class Cell:
    """One row's view of a running mode. `tasks` and `queue` are sync or async, as the row is."""

    def __init__(self, mode, flavour, project, module, sandbox):
        self.mode = mode
        self.app = module.app
        self.is_async = flavour == "async"
        self.tasks = module.TASKS[flavour]
        self.key = uuid.uuid4().hex  # names the cell's gate, and its lines in the ledger
        self.patience = 20
        self._flavour = flavour
        self._project = project
        self._sandbox = sandbox

    @property
    def queue(self):
        return self.app.queue(self._flavour)

    def run(self):
        """Only the sandbox has to be told to run its jobs."""
        if self._sandbox:
            self._sandbox.run_for(1, propagate=False)

    @contextmanager
    def held(self):
        """The block runs while a job waits at the cell's gate, which opens afterwards."""
        with ThreadPoolExecutor(1) as thread:
            ran = thread.submit(self.run)
            try:
                self.noted("start", self.key)
                yield
            finally:
                self.open_gate()
            ran.result()

    def open_gate(self):
        self._project.open_gate(self.key)

    def get(self, result):
        """The value of a task's result or of a queue's job. Raises its error."""
        self.run()
        return (getattr(result, "finished", None) or result.get)(timeout=self.patience)

    def noted(self, event, key, count=1):
        """The ledger's matching lines, once there are at least `count`."""
        return self._project.wait_for(event, key, count, self.patience)

    def names(self, event, key, count):
        return [line.name for line in self.noted(event, key, count)]
