"""Results in Celery's SQL tables, through SQLAlchemy."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, cast

import msgspec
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
from chervil.exceptions import ChervilError, ImproperlyConfigured, InvalidOption, ResultRefused
from chervil.store.common import pages
from chervil.utils.redaction import encodable, redact

log = logging.getLogger("chervil.worker")

_ID_LENGTH = 155
_STATUS_LENGTH = 50
_NAME_LENGTH = 155
_NAMES = ("name", "worker", "queue")
_SERIALIZED = ("args", "kwargs", "stamps")
_EXTENDED_COLUMNS: dict[str, sa.types.TypeEngine[Any]] = {
    **dict.fromkeys(_NAMES, sa.String(_NAME_LENGTH)),
    **dict.fromkeys(_SERIALIZED, sa.LargeBinary()),
    "retries": sa.Integer(),
}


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
        self._extended = list(_EXTENDED_COLUMNS) if conf.result_extended else []
        self._tasks = self._table(
            names.get("task", "celery_taskmeta"),
            schemas.get("task"),
            "task",
            sa.Column("status", sa.String(_STATUS_LENGTH)),
            sa.Column("traceback", sa.Text),
            sa.Column("children", sa.LargeBinary),
            *(sa.Column(name, _EXTENDED_COLUMNS[name]) for name in self._extended),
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
            try:
                self._write_page(page)
            except ResultRefused:
                # Arguments that a column does not take, such as MySQL's of 64 KiB, must not cost the result.
                # A refused batch is halved by the caller, until one result is left.
                task_id, row = page[0]
                if len(results) > 1 or not row.extra:
                    raise
                self._write_page([(task_id, msgspec.structs.replace(row, extra=b""))])

    def read(self, ids: Sequence[str], watch: bool = False) -> list[bytes | None]:
        column = self._tasks.c
        query = sa.select(column.task_id, column.status, column.result, column.traceback, column.date_done)
        with self.translating_errors(), self._transaction() as connection:
            query = query.add_columns(*(column[name] for name in self._extended))
            found = {
                row.task_id: pack(
                    Row(row.status, row.result, row.traceback, [], row.date_done, self._extra_of(row))
                )
                for page in pages(ids)
                for row in connection.execute(query.where(column.task_id.in_(page)))
            }
        return [found.get(each) for each in ids]

    def forget(self, ids: Sequence[str]) -> None:
        for page in pages(ids):
            self._execute(self._tasks.delete().where(self._tasks.c.task_id.in_(page)))

    def remove_expired(self) -> None:
        for table in (self._tasks, self._groups) if self.expires else ():
            self._execute(table.delete().where(table.c.date_done < _naive(self.oldest_kept())))

    def save_group(self, group_id: str, tree: Tree) -> None:
        groups = self._groups
        values = {"result": self.format.dumps(tree), "date_done": _naive(datetime.now(UTC))}
        with self.translating_errors():
            try:
                with self._transaction() as connection:
                    connection.execute(groups.insert().values(taskset_id=group_id, **values))
            except sa.exc.IntegrityError:  # it has been saved before
                self._execute(groups.update().where(groups.c.taskset_id == group_id).values(values))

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

    def _dump_extra(self, extra: dict[str, Any]) -> bytes:
        """The values of the extended columns. One that cannot be serialized is left out."""
        if "name" not in extra:
            return b""
        columns = {name: _fitted(extra[name]) for name in _NAMES if extra.get(name)}
        values: dict[str, Any] = {name: extra[name] for name in ("args", "kwargs") if name in extra}
        if names := extra.get("stamped_headers"):
            stamps = {name: extra[name] for name in names if name in extra}
            values["stamps"] = {"stamped_headers": names, "stamps": stamps}
        serialized = {}
        for name, value in values.items():
            with suppress(ChervilError):
                serialized[name] = self.format.dumps(value)
        return pack(columns | serialized | {"retries": extra.get("retries")})

    def _load_extra(self, data: bytes) -> dict[str, Any]:
        columns = _unpack_columns(data)
        for name in _SERIALIZED:
            if serialized := columns.pop(name, None):
                with suppress(ChervilError):  # the result is still worth reading
                    columns[name] = self.format.loads(serialized)
        match columns.pop("stamps", None):
            case {"stamped_headers": list() as names, "stamps": dict() as stamps}:
                return stamps | columns | {"stamped_headers": names}
        return columns

    def _extra_of(self, row: object) -> bytes:
        return pack({name: getattr(row, name) for name in self._extended}) if self._extended else b""

    def _write_page(self, rows: Sequence[tuple[str, Row]]) -> None:
        with self.translating_errors():
            try:
                self._write(rows)
            except sa.exc.IntegrityError:  # somebody else has just written one of these
                self._write(rows)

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
            for task_id, row in rows if self._extended else ():
                columns = _unpack_columns(row.extra)
                values[task_id] |= {name: columns.get(name) for name in self._extended}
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
            self._make_tables()
            if self._extended:
                self._add_extended_columns()
            self._has_tables = True
        with self._engine.begin() as connection:
            yield connection

    def _make_tables(self) -> None:
        """One part at a time, since another process that is making them too may get to each one first."""
        for table in (self._tasks, self._groups):
            for part in (cast(sa.Sequence, table.c.id.default), table):
                with suppress(sa.exc.DatabaseError):
                    part.create(self._engine, checkfirst=True)
                part.create(self._engine, checkfirst=True)

    def _add_extended_columns(self) -> None:
        """As Celery does. Results go without any column that this user may not add."""
        table = self._engine.dialect.identifier_preparer.format_table(self._tasks)
        failures = {}
        for name in self._missing_columns():
            column = sa.schema.CreateColumn(self._tasks.c[name]).compile(self._engine)
            statement = f"ALTER TABLE {table} ADD {column}"
            try:
                with self._engine.begin() as connection:
                    connection.exec_driver_sql(statement)
            except sa.exc.DatabaseError as error:  # another process may have just added it
                failures[name] = redact(str(error.orig).partition("\n")[0]), statement
        missing = self._missing_columns() if failures else []
        for name in failures.keys() & missing:
            log.warning("Results are kept without their %s (%s). Run: %s", name, *failures[name])
        self._extended = [name for name in _EXTENDED_COLUMNS if name not in missing]

    def _missing_columns(self) -> list[str]:
        columns = sa.inspect(self._engine).get_columns(self._tasks.name, self._tasks.schema)
        present = {column["name"] for column in columns}
        return [name for name in _EXTENDED_COLUMNS if name not in present]


def _unpack_columns(data: bytes) -> dict[str, Any]:
    return msgspec.msgpack.decode(data, type=dict[str, Any]) if data else {}


def _fitted(name: object) -> str:
    return encodable(str(name)).replace("\0", "\\0")[:_NAME_LENGTH]


def _naive(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None)
