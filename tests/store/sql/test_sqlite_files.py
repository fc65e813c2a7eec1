"""A SQLite store's files: who may read them, and what happens when they go, or fill their disk."""

import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from chervil.exceptions import StoreError, StoreUnavailable
from chervil.store import open_store
from chervil.store.protocol import StoreOptions
from tests.support.stores import add, drain, job


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobs.db"


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(
            closing(open_store(f"sqlite:///{path}", StoreOptions(**options)))
        )


def elsewhere(path, source):
    """Runs `source` in another process, with the file open as `store`."""
    opening = "from chervil.store import open_store; from tests.support.stores import *"
    source = f"{opening}; store = open_store('sqlite:///{path}'); {source}"
    subprocess.run([sys.executable, "-c", source], check=True)


def modes(folder):
    return {stat.S_IMODE(each.stat().st_mode) for each in folder.rglob("*")}


@pytest.mark.parametrize("pattern", ["jobs.db", "jobs.db*"])
@pytest.mark.parametrize("is_producer_first", [True, False])
def test_a_worker_follows_a_file_that_is_deleted(path, connect, caplog, pattern, is_producer_first):
    worker = connect(path)
    add(worker, job("old"))
    for each in path.parent.glob(pattern):
        each.unlink()
    if not is_producer_first:
        assert drain(worker) == []
    elsewhere(path, "add(store, job('new'))")
    assert drain(worker) == ["new"]
    assert caplog.text.count("was deleted or replaced") == 1


def test_a_producer_follows_a_file_that_is_replaced(path, connect, caplog):
    backup = path.with_name("backup.db")
    elsewhere(backup, "add(store, job('restored')); store.close()")
    producer, worker = connect(path), connect(path)
    add(producer, job("old"))
    worker.now()
    backup.replace(path)
    add(producer, job("new"))
    assert drain(worker) == ["restored", "new"]
    assert "was deleted or replaced" in caplog.text
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has locks for an open file")
def test_a_newcomer_does_not_play_the_old_log_into_a_replacement(path, connect):
    backup = path.with_name("backup.db")
    elsewhere(backup, "add(store, job('restored')); store.close()")
    idle = connect(path)
    add(idle, job("old"))
    backup.replace(path)
    newcomer = connect(path, timeout=0.1)
    with pytest.raises(StoreUnavailable, match="was replaced"):
        newcomer.count()
    idle.now()
    assert drain(newcomer) == ["restored"]


def test_a_file_that_is_moved_away_takes_all_its_jobs(path, connect):
    store = connect(path)
    add(store, job("old"))
    moved = path.rename(path.with_name("moved.db"))
    add(store, job("new"))
    assert drain(connect(moved)) == ["old"]
    assert drain(store) == ["new"]


def test_the_jobs_in_a_deleted_log_are_rescued(path, connect, caplog):
    store = connect(path)
    add(store, job("old"))
    os.unlink(f"{path}-wal")
    add(store, job("new"))
    elsewhere(path, "assert drain(store) == ['old', 'new']")
    assert "-wal was deleted" in caplog.text


def test_a_sqlite_that_is_too_old_is_refused(path, monkeypatch):
    add(store := open_store(f"sqlite:///{path}"), job("a"))
    store.close()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StoreError, match=r"3\.34\.1.*3\.35"):
        open_store(f"sqlite:///{path}")
    source = (
        "import sqlite3; sqlite3.sqlite_version_info = 3, 34, 1; from chervil.admin.cli import main; "
        f"main(['--store', 'sqlite:///{path}', 'doctor'])"
    )
    ran = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=False)
    assert ran.returncode == 1
    assert "needs 3.35" in ran.stdout


def test_a_new_store_is_private(path, connect):
    store = connect(path)
    add(store, job("a"))
    with closing(store.listen("work")):
        assert modes(path.parent) == {0o600, 0o700}


def test_a_store_that_is_opened_to_a_group_shares_its_other_files(path, connect):
    store = connect(path)
    add(store, job("a"))
    store.listen("work").close()
    store.close()
    path.chmod(0o660)
    add(store := connect(path), job("b"))
    with closing(store.listen("work")):
        assert modes(path.parent) == {0o660, 0o770}


_ON_A_SMALL_DISK = """
import itertools, sys
from contextlib import suppress
import pytest
from chervil.exceptions import StoreFull
from chervil.store import open_store
from chervil.store.records import Delete
from tests.support.stores import add, drain, job

folder, size, filler, remedy = sys.argv[1:]
store, added = open_store(f"sqlite:///{folder}/jobs.db"), []
with pytest.raises(StoreFull):
    for batch in itertools.count():
        jobs = [job(f"{batch}-{n}", payload=bytes(int(size))) for n in range(10)]
        add(store, *jobs)
        added += [each.id for each in jobs]
if filler == "closed":
    store.close()
with suppress(OSError), open(f"{folder}/other", "wb", buffering=0) as other:
    while filler != "none":
        other.write(bytes(4096))
with pytest.raises(StoreFull):
    add(store, *(job(f"late-{n}", payload=bytes(int(size))) for n in range(10)))
assert len(added) * int(size) > 1_000_000
if remedy == "drain":
    assert drain(store) == added
for start in range(0, len(added), 1000):
    store.change(added[start : start + 1000], Delete())
assert store.count() == {}
add(store, job("again"))
"""


@pytest.mark.parametrize("remedy", ["drain", "purge"])
@pytest.mark.parametrize(("size", "filler"), [(500, "none"), (20_000, "open"), (900, "closed")])
def test_a_full_disk_can_be_drained_or_purged(tmp_path, size, filler, remedy):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=12m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("this user cannot mount a small disk")
    arguments = [sys.executable, "-c", _ON_A_SMALL_DISK, tmp_path, str(size), filler, remedy]
    ran = subprocess.run([*mount, *arguments], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
