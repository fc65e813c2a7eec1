"""The options of long-running commands: detaching, pid files, logs, metrics and `--reload`."""

from __future__ import annotations

import grp
import os
import pwd
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any, NamedTuple

import click
import psutil

from chervil.admin.cli.options import Decorator, option_group
from chervil.exceptions import ImproperlyConfigured
from chervil.utils.imports import require
from chervil.worker.config import node_path
from chervil.worker.logs import FORMAT_VARIABLE

_RELOADED_VARIABLE = "CHERVIL_RELOADING"
_POLL_MILLISECONDS = 200


def ignored_option(*names: str, is_flag: bool = False) -> Decorator:
    """Accepts one of Celery's options that has no effect here."""
    return click.option(*names, is_flag=is_flag, expose_value=False, hidden=True)


daemon_options = option_group(
    click.option("-f", "--logfile", metavar="FILE", help="Log here. %n stands for the name before @."),
    click.option("--pidfile", metavar="FILE", help="Holds the process id, and keeps out a second start."),
    click.option("-D", "--detach", is_flag=True, help="Go on in the background. Give --logfile too."),
    click.option("--uid", metavar="USER", help="Run as this user."),
    click.option("--gid", metavar="GROUP", help="Run as this group."),
    click.option("--umask", metavar="MASK", help="Such as 022."),
    ignored_option("--executable"),
)


class Daemon(NamedTuple):
    logfile: str | None
    pidfile: str | None
    detach: bool
    uid: str | None
    gid: str | None
    umask: str | None

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Daemon:
        return cls(*(options.pop(field) for field in cls._fields))

    def drop_privileges(self) -> None:
        """Applies --uid, --gid and --umask. Call it before the app is imported, so that they cover it."""
        try:
            if self.umask:
                os.umask(int(self.umask, 8 if self.umask.startswith("0") else 10))
            user = self.uid and (
                pwd.getpwuid(int(self.uid)) if self.uid.isdigit() else pwd.getpwnam(self.uid)
            )
            group = self.gid and (int(self.gid) if self.gid.isdigit() else grp.getgrnam(self.gid).gr_gid)
            if isinstance(group, int) or user:
                group = group if isinstance(group, int) else user.pw_gid  # type: ignore[union-attr]
                if os.getuid() == 0:
                    os.setgroups(os.getgrouplist(user.pw_name, group) if user else [group])
                os.setgid(group)
            if user:
                os.setuid(user.pw_uid)
        except (KeyError, ValueError, OSError) as error:
            raise ImproperlyConfigured(f"--uid, --gid or --umask cannot be applied: {error}") from error

    def log_file(self, node: str) -> str | None:
        return os.path.abspath(node_path(self.logfile, node)) if self.logfile else None

    @contextmanager
    def running(self, node: str) -> Iterator[None]:
        path = Path(node_path(self.pidfile, node)).absolute() if self.pidfile else None
        if path:
            _write_pidfile(path)
        if self.detach:
            _detach(path)
        try:
            yield
        finally:
            if path:
                path.unlink(missing_ok=True)


def _write_pidfile(path: Path) -> None:
    with suppress(OSError):
        holder = path.read_text().strip()
        # In a restarted container, the stale file holds our own id.
        if holder.isdigit() and int(holder) != os.getpid() and psutil.pid_exists(int(holder)):
            raise ImproperlyConfigured(f"Process {holder} holds {path}. Stop it, or name another --pidfile.")
        if holder.isdigit() or not holder:
            path.unlink()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x") as file:
            file.write(f"{os.getpid()}\n")
    except OSError as error:
        raise ImproperlyConfigured(f"{path} cannot be the --pidfile: {error.strerror}.") from error


def _detach(pidfile: Path | None) -> None:
    if child := os.fork():
        if pidfile:
            pidfile.write_text(f"{child}\n")
        os._exit(0)
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)


def _choose_log_format(context: click.Context, option: click.Parameter, chosen: str | None) -> None:
    if chosen:  # through the environment, which spawned children inherit
        os.environ[FORMAT_VARIABLE] = chosen


monitoring_options = option_group(
    click.option(
        "--metrics-port", type=click.IntRange(0, 65_535), help="Serve /metrics, /healthz and /readyz."
    ),
    click.option("--metrics-host", metavar="HOST", help="Where that port listens. Default: 127.0.0.1."),
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        envvar=FORMAT_VARIABLE,
        expose_value=False,
        callback=_choose_log_format,
        help="json writes one object a line.",
    ),
)


def is_reloaded() -> bool:
    return _RELOADED_VARIABLE in os.environ


def run_reloading(started_in: Path) -> None:
    """Reruns this command whenever a Python file changes. If it fails, it waits for the next change."""
    watchfiles = require("watchfiles", "--reload", "reload")

    stop = threading.Event()
    command: subprocess.Popen[bytes] | None = None

    def forward_signal(number: int, _: object) -> None:
        if command and stop.is_set():
            command.send_signal(number)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, forward_signal)
    polls = watchfiles.watch(
        Path.cwd(),
        watch_filter=watchfiles.PythonFilter(),
        stop_event=stop,
        rust_timeout=_POLL_MILLISECONDS,
        yield_on_timeout=True,  # the first start comes once the watch is on, so that no change is missed
    )
    try:
        for changes in polls:
            if command and changes:
                click.echo(f"{min(path for _, path in changes)} changed. Restarting.")
                _stop(command)
            for _, path in changes:  # cached bytecode misses an edit that keeps the second and the size
                with suppress(OSError):
                    os.unlink(cache_from_source(path))
            if not stop.is_set() and (changes or command is None):
                environment = os.environ | {_RELOADED_VARIABLE: "1"}
                arguments = [sys.executable, *sys.orig_argv[1:]]
                command = subprocess.Popen(arguments, cwd=started_in, env=environment, process_group=0)
    finally:
        if command:
            _stop(command)


def _stop(command: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        command.send_signal(signal.SIGINT)
    command.wait()
