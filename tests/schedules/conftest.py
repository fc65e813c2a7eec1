"""A store of any kind whose schedulers see a clock that the test moves."""

from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from chervil import Chervil
from chervil.beat.scheduler import Scheduler
from chervil.client.options import JobOptions, payload_context
from chervil.store.records import Query


class World:
    def __init__(self, url, stack):
        self.url = url
        self.now = datetime(2031, 1, 6, tzinfo=UTC).timestamp()
        self._stack = stack
        self.app = self.new_app()

    def new_app(self, entries=None, **settings):
        app = self._stack.enter_context(Chervil(store=self.url, beat_schedule=entries, **settings))
        app.client.store.now = lambda: self.now
        return app

    def scheduler(self, entries=None, **settings):
        scheduler = Scheduler(self.new_app(entries, **settings))
        self.pass_time(0, scheduler)
        return scheduler

    def pass_time(self, seconds, *schedulers):
        self.now += seconds
        for scheduler in schedulers:
            while scheduler.step() == 0:
                pass

    def calls(self, name=None, app=None):
        """The task, arguments and tick of each job, oldest first."""
        client = (app or self.app).client
        calls = []
        for record in sorted(client.scan(Query(name=name)), key=lambda record: record.id):
            context = payload_context(record.name, record.id, record.options, record.links)
            tick = JobOptions.decode(record.options).headers["scheduled_at"]
            calls.append((record.name, client.codec.open(record.payload, context), tick))
        return calls

    def ticks(self, name=None):
        return sorted(datetime.fromisoformat(tick) for *_, tick in self.calls(name))

    def info(self, name):
        return {each.name: each for each in self.app.list_crons()}[name]


@pytest.fixture
def world(store_url):
    with ExitStack() as stack:
        yield World(store_url, stack)


@pytest.fixture
def local(sqlite_url):
    """For what no store has a part in."""
    with ExitStack() as stack:
        yield World(sqlite_url, stack)
