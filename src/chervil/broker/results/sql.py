"""Results in Celery's SQL tables, through SQLAlchemy."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from chervil.broker.protocol import ResultMessage
from chervil.broker.results import (
    BackendConfig,
    EncodedResult,
    Row,
    RowBackend,
    Tree,
    is_refused_by_database,
    pack,
    unpack,
)
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.store.common import pages
from chervil.utils.redaction import redact

_ID_LENGTH = 155
_STATUS_LENGTH = 50


class SqlBackend(RowBackend):
    failures = (sa.exc.SQLAlchemyError,)

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        conf = config.conf
        options = {"pool_pre_ping": True, **(conf.database_engine_options or {})}
        try:
            self._engine = sa.create_engine(config.url.partition("+")[2], **options)
        except (sa.exc.ArgumentError, ImportError) as error:
            raise ImproperlyConfigured(
                f"SQLAlchemy cannot use {self.location}: {redact(str(error))}"
            ) from error
        names, schemas = conf.database_table_names or {}, conf.database_table_schemas or {}
        self._metadata = sa.MetaData()
        self._tasks = self._table(
            names.get("task", "celery_taskmeta"),
            schemas.get("task"),
            "task",
            sa.Column("status", sa.String(_STATUS_LENGTH)),
            sa.Column("traceback", sa.Text),
            sa.Column("children", sa.LargeBinary),
        )
        self._groups = self._table(names.get("group", "celery_tasksetmeta"), schemas.get("group"), "taskset")
        self._pid = os.getpid()
        self._has_tables = False

    def encode(self, result: ResultMessage) -> bytes:
        if len(result.status) > _STATUS_LENGTH:
            raise InvalidOption(f"In SQL, a state's name has at most {_STATUS_LENGTH} characters.")
        return super().encode(result)

    def write(self, results: Sequence[EncodedResult]) -> None:
        rows: dict[str, Row] = {}
        for each in results:
            # An id that does not fit would fail the whole batch, and no reader could ask for it.
            if self.takes_id(each.id) and (each.id not in rows or rows[each.id].status != "SUCCESS"):
                rows[each.id] = unpack(each.data)
        for page in pages(list(rows.items())):
            with self.translating_errors():
                try:
                    self._write(page)
                except sa.exc.IntegrityError:  # somebody else has just written one of these
                    self._write(page)

    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        column = self._tasks.c
        query = sa.select(column.task_id, column.status, column.result, column.traceback, column.date_done)
        with self.translating_errors(), self._transaction() as connection:
            found = {
                task_id: pack(Row(status, result, traceback, [], date))
                for page in pages(ids)
                for task_id, status, result, traceback, date in connection.execute(
                    query.where(column.task_id.in_(page))
                )
            }
        return [found.get(each) for each in ids]

    def forget(self, ids: Sequence[str]) -> None:
        for page in pages(ids):
            self._execute(self._tasks.delete().where(self._tasks.c.task_id.in_(page)))

    def remove_expired(self) -> None:
        for table in (self._tasks, self._groups) if self.expires else ():
            self._execute(table.delete().where(table.c.date_done < _naive(self.oldest_kept())))

    def save_group(self, group_id: str, tree: Tree) -> None:
        self.delete_group(group_id)
        values = {
            "taskset_id": group_id,
            "result": self.format.dumps(tree),
            "date_done": _naive(datetime.now(UTC)),
        }
        self._execute(self._groups.insert().values(values))

    def restore_group(self, group_id: str) -> Tree | None:
        with self.translating_errors(), self._transaction() as connection:
            data = connection.scalar(
                sa.select(self._groups.c.result).where(self._groups.c.taskset_id == group_id)
            )
        return self.format.loads(data) if data else None

    def delete_group(self, group_id: str) -> None:
        self._execute(self._groups.delete().where(self._groups.c.taskset_id == group_id))

    def takes_id(self, task_id: str) -> bool:
        return len(task_id) <= _ID_LENGTH and "\0" not in task_id

    def is_refusal(self, error: Exception) -> bool:
        is_about_data = isinstance(error, sa.exc.DataError | sa.exc.IntegrityError)
        return is_about_data or is_refused_by_database(getattr(error, "orig", None))

    def close(self) -> None:
        self._engine.dispose(close=self._pid == os.getpid())

    def _table(self, name: str, schema: str | None, kind: str, *columns: sa.Column[Any]) -> sa.Table:
        number = sa.Integer().with_variant(sa.BigInteger, "mssql")
        return sa.Table(
            name,
            self._metadata,
            sa.Column("id", number, sa.Sequence(f"{kind}_id_sequence", schema=schema), primary_key=True),
            sa.Column(f"{kind}_id", sa.String(_ID_LENGTH), unique=True),
            sa.Column("result", sa.LargeBinary),
            sa.Column("date_done", sa.DateTime, index=True),
            *columns,
            schema=schema,
            sqlite_autoincrement=True,
        )

    def _write(self, rows: Sequence[tuple[str, Row]]) -> None:
        tasks = self._tasks
        # `children` is left alone: tables that older Celery made have no such column.
        values = {
            task_id: {
                "status": row.status,
                "result": row.result,
                "traceback": row.traceback,
                "date_done": row.date_done and _naive(row.date_done),
            }
            for task_id, row in rows
        }
        with self._transaction() as connection:
            known = set(connection.scalars(sa.select(tasks.c.task_id).where(tasks.c.task_id.in_(values))))
            if new := [row | {"task_id": task_id} for task_id, row in values.items() if task_id not in known]:
                connection.execute(tasks.insert(), new)
            if known:
                update = tasks.update().where(
                    tasks.c.task_id == sa.bindparam("known"), tasks.c.status != "SUCCESS"
                )
                connection.execute(
                    update, [values[task_id] | {"known": task_id} for task_id in sorted(known)]
                )

    def _execute(self, statement: sa.Executable) -> None:
        with self.translating_errors(), self._transaction() as connection:
            connection.execute(statement)

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        if not self._has_tables:
            with suppress(sa.exc.DatabaseError):  # another process may be making them too
                self._metadata.create_all(self._engine)
            self._metadata.create_all(self._engine)
            self._has_tables = True
        with self._engine.begin() as connection:
            yield connection


def _naive(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None)
