"""Where a worker's log goes, and how it looks."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from chervil import signals
from chervil.app.request import running_request
from chervil.client.settings import Settings
from chervil.exceptions import ImproperlyConfigured
from chervil.store.records import ClaimedJob
from chervil.telemetry import hooks
from chervil.utils.log import TASK_LOGGER, LoggingProxy, TaskFormatter, base_logger, mlevel
from chervil.utils.redaction import HIDDEN, encodable, inert, is_secret, redact

FORMAT_VARIABLE = "CHERVIL_LOG_FORMAT"

_COLOURS = {logging.DEBUG: 2, logging.WARNING: 33, logging.ERROR: 31, logging.CRITICAL: 31}
_STANDARD_FIELDS = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime", hooks.JOB_FIELDS})
_ERROR = re.compile(r"[\w.<>]+(: |$)")  # the line of a traceback that names the exception
_NAMED_JOB = "%s[%s]"  # how our own lines name a job, also in the supervisor, which runs none

_current_job: ContextVar[ClaimedJob | None] = ContextVar("current_job", default=None)


def set_up_logging(conf: Settings, level: str) -> None:
    """A receiver of `setup_logging` takes the whole of it over."""
    root, tasks = logging.getLogger(), logging.getLogger(TASK_LOGGER)
    about = {"loglevel": mlevel(level), "logfile": conf.worker_log_file, "colorize": False}
    if signals.setup_logging.send_or_raise(None, format=conf.worker_log_format, **about):
        _follow_celerys_loggers(conf, tasks)
        return
    if conf.worker_hijack_root_logger or not root.handlers:
        _install_handlers(conf, level, root, tasks)
    else:
        _follow_celerys_loggers(conf, tasks)
    signals.after_setup_logger.send_or_raise(None, logger=root, format=conf.worker_log_format, **about)
    signals.after_setup_task_logger.send_or_raise(
        None, logger=tasks, format=conf.worker_task_log_format, **about
    )


def _follow_celerys_loggers(conf: Settings, tasks: logging.Logger) -> None:
    """A `Celery` app that sets up logging itself has given its handlers and levels to Celery's loggers."""
    if conf.is_celery:
        base_logger.parent, theirs = logging.getLogger("celery"), logging.getLogger("celery.task")
        if theirs.handlers or theirs.level:
            tasks.parent = theirs
        tasks.setLevel(tasks.level)  # which makes every logger forget its effective level


def redirect_output(conf: Settings) -> None:
    """Sends what tasks print to the log."""
    if conf.worker_redirect_stdouts and not signals.setup_logging.receivers:
        logger, level = logging.getLogger("chervil.redirected"), conf.worker_redirect_stdouts_level
        sys.stdout, sys.stderr = (LoggingProxy(logger, level, each) for each in (sys.stdout, sys.stderr))


def _open_handler(path: str | None) -> logging.Handler:
    if path is None:
        return logging.StreamHandler()
    from logging.handlers import WatchedFileHandler  # it opens the file again after logrotate has moved it

    class PrivateFileHandler(WatchedFileHandler):
        """Tracebacks quote jobs' data, so a new file is only for its owner and its group."""

        def _open(self) -> Any:
            opener = partial(os.open, mode=0o660)
            return open(self.baseFilename, "a", encoding="utf-8", errors="backslashreplace", opener=opener)

    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        return PrivateFileHandler(path)
    except OSError as error:
        raise ImproperlyConfigured(f"{path} cannot be the --logfile: {error.strerror}.") from error


def wants_json(conf: Settings) -> bool:
    chosen = os.environ.get(FORMAT_VARIABLE)
    return chosen == "json" if chosen else bool(conf.worker_log_json)


def _install_handlers(conf: Settings, level: str, root: logging.Logger, tasks: logging.Logger) -> None:
    for logger, line_format, date_format in (
        (root, conf.worker_log_format, conf.worker_log_datefmt),
        (tasks, conf.worker_task_log_format, conf.worker_task_log_datefmt),
    ):
        handler = _open_handler(conf.worker_log_file)
        text = TextFormatter(line_format, date_format, is_file=bool(conf.worker_log_file))
        handler.setFormatter(JsonFormatter() if wants_json(conf) else text)
        logger.handlers = [handler]
    root.setLevel(level.upper())
    tasks.propagate = False


class TextFormatter(TaskFormatter):
    """Hides secrets, and keeps what jobs say from steering the terminal."""

    def __init__(self, line_format: str, date_format: str | None = None, is_file: bool = False) -> None:
        super().__init__(line_format, date_format)
        self._has_colour = not is_file and sys.stderr.isatty() and not os.environ.get("NO_COLOR")

    def format(self, record: logging.LogRecord) -> str:
        text = inert(redact(super().format(record)), keep_lines=True)
        if self._has_colour and (colour := _COLOURS.get(record.levelno)):
            return text.replace(record.levelname, f"\x1b[{colour}m{record.levelname}\x1b[0m", 1)
        return text


class JsonFormatter(logging.Formatter):
    """One object a line, with the job that is running and whatever was given as `extra`."""

    def __init__(self) -> None:
        super().__init__()
        if _JOB_KEEPER not in hooks.observers:
            hooks.observers.append(_JOB_KEEPER)

    def format(self, record: logging.LogRecord) -> str:
        extra = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": _clean(record.getMessage()),
            **_job_of(record),
        }
        if record.name == hooks.failure_log.name:  # its traceback may be from another process, and is text
            heading, _, traceback = str(line["message"]).partition("\n")
            summary = next((each for each in reversed(traceback.splitlines()) if _ERROR.match(each)), "")
            line |= {"message": f"{heading} {summary}".rstrip(": "), "exception": traceback}
        if record.exc_info:
            line["exception"] = _clean(self.formatException(record.exc_info))
        if record.stack_info:
            line["stack"] = _clean(record.stack_info)
        for key, value in extra.items():
            line.setdefault(key, HIDDEN if is_secret(key) else _as_field(value))
        return msgspec.json.encode(line).decode()


class _JobKeeper(hooks.Observer):
    @contextmanager
    def running(self, job: ClaimedJob) -> Iterator[None]:
        token = _current_job.set(job)
        try:
            yield
        finally:
            _current_job.reset(token)


_JOB_KEEPER = _JobKeeper()


def _job_of(record: logging.LogRecord) -> dict[str, object]:
    job = _current_job.get()
    before, is_named, _ = str(record.msg).partition(_NAMED_JOB)
    if is_named and record.name.startswith("chervil.") and isinstance(record.args, tuple):
        name, job_id = record.args[before.count("%") :][:2]
    elif request := running_request():
        name, job_id = request.task, request.id
    elif job:
        name, job_id = job.name, job.id
    else:
        return {}
    about = hooks.about(job) if job and job.id == job_id else vars(record)
    fields = {"job_id": job_id, "task": name, **about.get(hooks.JOB_FIELDS, {})}
    return {field: _as_field(value) for field, value in fields.items()}


def _as_field(value: object) -> object:
    return value if value is None or type(value) in (bool, int, float) else _clean(str(value))


def _clean(text: str) -> str:
    return encodable(redact(text))
