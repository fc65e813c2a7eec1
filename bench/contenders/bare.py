"""The store with no queue on it: one `INSERT` or one `LPUSH` for a job, on a connection for each thread."""

import socket
import sqlite3
import threading
from urllib.parse import urlsplit

import psycopg

from bench.contenders import job

_address = urlsplit(job.URL)


class Postgres(threading.local):
    def __init__(self):
        self.connection = psycopg.connect(job.URL, autocommit=True)

    def install(self):
        self.connection.execute("CREATE TABLE jobs (id bigserial PRIMARY KEY, number bigint, text text)")

    def send(self, number, text):
        if job.SHAPE != "transaction":
            self._insert(number, text)
            return
        with self.connection.transaction():
            self.connection.execute(job.ORDER)
            self._insert(number, text)

    def count(self):
        return self.connection.execute("SELECT count(*) FROM jobs").fetchone()[0]

    def _insert(self, number, text):
        self.connection.execute("INSERT INTO jobs (number, text) VALUES (%s, %s)", (number, text))


class SQLite(threading.local):
    def __init__(self):
        self.connection = sqlite3.connect(_address.path[1:], timeout=job.PATIENCE, isolation_level=None)
        self.connection.execute("PRAGMA synchronous = FULL")

    def install(self):
        self.connection.execute("PRAGMA journal_mode = WAL")
        self.connection.execute("CREATE TABLE jobs (id INTEGER PRIMARY KEY, number, text)")

    def send(self, number, text):
        self.connection.execute("INSERT INTO jobs (number, text) VALUES (?, ?)", (number, text))

    def count(self):
        return self.connection.execute("SELECT count(*) FROM jobs").fetchone()[0]


class Redis(threading.local):
    """On a plain socket, since a client library would cost more than the command."""

    def __init__(self):
        self.socket = socket.create_connection((_address.hostname, _address.port))

    def install(self):
        pass

    def send(self, number, text):
        self._ask(f"LPUSH jobs {number},{text}")

    def count(self):
        return self._ask("LLEN jobs")

    def _ask(self, command):
        self.socket.sendall(f"{command}\r\n".encode())
        return int(self.socket.recv(64).removeprefix(b":"))


store: Postgres | SQLite | Redis


def connect():
    global store
    store = {"postgresql": Postgres, "sqlite": SQLite, "redis": Redis}[_address.scheme]()


def install():
    store.install()


def send(number, text):
    store.send(number, text)


def waiting():
    return store.count()
