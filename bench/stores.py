"""An empty store for each trial. Making one of these raises `MissingProgram` if its server is missing."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import amqp
import psycopg
import redis

from tests.support.brokers import RabbitServer
from tests.support.servers import HOST, PostgresServer, RedisServer


class Store:
    title: str
    version: str
    adapter_suffix = ""  # contenders have adapters of their own for some stores

    def fresh(self, folder: Path) -> contextlib.AbstractContextManager[str]:
        """Gives the URL of an empty store, and deletes it afterwards."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Redis(Store):
    title = "Redis"

    def __init__(self) -> None:
        with RedisServer() as server, redis.Redis.from_url(server.url) as client:
            self.version = client.info("server")["redis_version"]

    @contextlib.contextmanager
    def fresh(self, folder: Path) -> Iterator[str]:
        with RedisServer() as server:
            yield server.url


class SQLite(Store):
    title = "SQLite"
    version = sqlite3.sqlite_version

    @contextlib.contextmanager
    def fresh(self, folder: Path) -> Iterator[str]:
        yield f"sqlite:///{folder / 'store.db'}"


class Postgres(Store):
    """One server and a new database each time, because a new cluster takes seconds."""

    title = "PostgreSQL"

    def __init__(self) -> None:
        self._server = PostgresServer().start()
        self._admin = psycopg.connect(self._server.url, autocommit=True)
        self.version = self._admin.info.parameter_status("server_version").split()[0]

    @contextlib.contextmanager
    def fresh(self, folder: Path) -> Iterator[str]:
        self._admin.execute("CREATE DATABASE trial")
        self._admin.execute("CHECKPOINT")  # so that no trial pays for the writes of the one before
        try:
            yield f"{self._server.url.rpartition('/')[0]}/trial"
        finally:
            self._admin.execute("DROP DATABASE trial WITH (FORCE)")

    def close(self) -> None:
        self._admin.close()
        self._server.close()


class RedisBroker(Redis):
    """For Celery's messages. The URL is the broker's and the result backend's, with a space between."""

    title = "Redis as Celery's broker"
    adapter_suffix = "_wire"

    @contextlib.contextmanager
    def fresh(self, folder: Path) -> Iterator[str]:
        with super().fresh(folder) as url:
            yield f"{url} {url}"


class RabbitBroker(Store):
    """One server, because it takes seconds to start."""

    title = "RabbitMQ as Celery's broker"
    adapter_suffix = "_wire"

    def __init__(self) -> None:
        self._server = RabbitServer().start()
        self._admin = amqp.Connection(f"{HOST}:{self._server.port}")
        self._admin.connect()
        self.version = self._admin.server_properties["version"]

    @contextlib.contextmanager
    def fresh(self, folder: Path) -> Iterator[str]:
        self._admin.channel().queue_delete("celery")
        with RedisServer() as backend:
            yield f"{self._server.url} {backend.url}"

    def close(self) -> None:
        self._admin.collect()
        self._server.close()


RECORD_STORES: dict[str, type[Store]] = {"redis": Redis, "sqlite": SQLite, "postgres": Postgres}
BROKERS: dict[str, type[Store]] = {"redis-broker": RedisBroker, "rabbitmq": RabbitBroker}
STORES = RECORD_STORES | BROKERS
