import io
import json
import subprocess
import sys
from itertools import pairwise

import pytest

from chervil import Chervil, chain, group
from chervil.client.worker_registry import live_workers
from chervil.operations.transfer import export_store, import_store
from chervil.store.records import Limits, OutcomeKind, Scope
from tests.support.stores import LONG, add, claim, drain, ids, job, numbered, settle, start
from tests.support.waiting import wait_until

KEYS = {"signing_keys": {"k": "0123456789abcdef" * 2}}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "backlog.jsonl"


@pytest.fixture
def source(new_store_url):
    with Chervil(store=new_store_url("sqlite")) as app:
        yield app


@pytest.fixture
def target(sqlite_url):
    with Chervil(store=sqlite_url) as app:
        yield app


@pytest.fixture
def export(chervil, source, file):
    return lambda *more, **options: chervil(
        "export", file, "--store", source.conf.store_url, *more, **options
    )


@pytest.fixture
def load(chervil, target, file):
    return lambda *more, **options: chervil(
        "import", file, "--store", target.conf.store_url, *more, **options
    )


def test_signed_workflows_move_through_every_store_and_then_finish(chervil, project, new_store_url, file):
    urls = [new_store_url(kind) for kind in ("sqlite", "redis", "postgres", "sqlite")]
    tasks = project.load("monitored", urls[0], **KEYS)
    add = tasks.add
    wide = group([add.s(number, 0) for number in range(1_200)])
    chord = (add.si(0, 0) | add.s(1).set(queue="slow") | group(add.s(1), add.s(2)) | tasks.total.s()).delay()
    dead = chain(tasks.fail.si(), add.si(1, 1)).delay()
    assert project.worker("--burst", "-c", 1).wait() == 0
    big = (wide | tasks.total.s().set(queue="a-queue-that-sorts-first") | add.s(1)).delay()
    saved = group(add.s(1, 1), add.s(2, 2)).delay().save()
    tasks.app.add_cron("nightly", "0 3 * * *", add, (1, 2))
    counts = tasks.app.counts()

    for old, new in pairwise(urls):
        chervil("export", file, "--yes", "--store", old)
        chervil("import", file, "--store", new)
        with Chervil(store=new) as moved:
            assert moved.counts() == counts

    app = project.load("monitored", urls[-1], **KEYS).app
    assert project.worker("--burst", "-Q", "default,slow,a-queue-that-sorts-first").wait() == 0
    assert app.AsyncResult(chord.id).get(timeout=0) == 5
    assert app.AsyncResult(big.id).get(timeout=0) == sum(range(1_200)) + 1
    assert app.GroupResult.restore(saved.id).get(timeout=0) == [2, 4]
    with pytest.raises(ValueError, match="no tea"):
        app.AsyncResult(dead.id).get(timeout=0)
    assert [each.name for each in app.list_crons()] == ["nightly"]


def test_order_and_limits_survive(chervil, store, store_url, load, target, file):
    running = start(store, job("running", group_key="h"))
    add(store, job("parent", queue="other"), job("g4", group_key="g", parents=["parent"]))
    add(store, *(job(f"g{number}", group_key="g") for number in (1, 2, 3)), job("h2", group_key="h"))
    settle(store, claim(store), OutcomeKind.RETRY, delay=LONG)
    settle(store, claim(store, queues=["other"]))
    add(store, job("z"), job("y"), job("urgent", priority=5), job("pushy", lifo=True))
    store.set_limits(Scope("queue", "other"), Limits(3, 2.5, paused=True, events=True))
    chervil("export", file, "--store", store_url)
    load()

    moved = target.client.store
    assert moved.limits("queue") == {Scope("queue", "other"): Limits(3, 2.5, paused=True)}
    assert moved.get([running.id])[0].losses == 1
    assert drain(moved) == ["urgent", "running", "pushy", "z", "y", "h2"]
    target.job("g1").promote()
    assert drain(moved) == ["g1", "g2", "g3", "g4"]


def test_an_interrupted_import_goes_on_and_brings_back_nothing_that_has_run(
    source, target, export, load, file
):
    add(source.client.store, *numbered("j", 1_200, keep=0))
    export()

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_store(target, io.BytesIO(file.read_bytes()), on_progress=interrupt)
    first = drain(target.client.store)
    assert 0 < len(first) < 1_200
    assert load("--json") == {"added": 1_200 - len(first), "skipped": len(first)}
    assert first + drain(target.client.store) == ids(numbered("j", 1_200))
    assert load("--json")["added"] == 0
    assert load("--again", "--json")["added"] == 1_200


def with_record(**fields):
    def edit(line):
        read = json.loads(line)
        return json.dumps(read | {"record": read["record"] | fields})

    return edit


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda line: line[:-9], "Line 3: "),
        (lambda line: "", "Line 5: 3 jobs were exported, but 2 are here"),
        (lambda line: "[" * 100_000, "Line 3: "),
        (with_record(priority=2**40), "Line 3: priority"),
        (with_record(queue="a\0"), "Line 3: queue"),
        (with_record(payload="not base64!"), "Line 3: Invalid base64"),
        (with_record(state="failed"), "Line 3: job 'j1' is failed, but ended_at"),
        (with_record(created_at=1e300), "Line 3: created_at"),
        (
            with_record(state="blocked", pending=1, links=[[["nobody", 0]]]),
            "Line 3: job 'j1' waits for 'nobody'",
        ),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(source, target, export, load, file, edit, complaint):
    add(source.client.store, *numbered("j", 3))
    export()
    lines = file.read_text().splitlines()
    lines[2] = edit(lines[2])
    file.write_text("\n".join(lines))
    assert complaint in load(status=1)
    assert target.counts() == {}


def test_a_cut_file_is_refused_unless_that_was_meant(source, export, load, file):
    add(source.client.store, *numbered("j", 3))
    export()
    file.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(file.read_bytes().splitlines()[:3]))
    assert "stops before the export's end" in load(status=1)
    assert load("--partial", "--json")["added"] == 2


def test_one_queue_can_be_piped(chervil, source, target):
    add(source.client.store, job("a"), job("b", queue="other"))
    command = [sys.executable, "-m", "chervil", "export", "-Q", "other", "--store", source.conf.store_url]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    chervil("import", "-", "--store", target.conf.store_url, input=output)
    assert target.counts() == {"other": {"waiting": 1}}


def test_export_is_careful(source, export, file):
    add(source.client.store, job("a"))
    assert "has no jobs" in export("-Q", "typo", status=1)
    file.write_text("precious")
    assert "pass --yes" in export(status=2)
    source.queue("idle").pull()
    wait_until(lambda: live_workers(source.client.store))
    assert "Stop the workers" in export("--yes", status=1)
    assert file.read_text() == "precious"
    assert export("--yes", "--live", "--json") == {"exported": 1}
    assert file.stat().st_mode & 0o077 == 0


def test_a_running_job_that_was_cancelled_does_not_run_again(store_url, target):
    with Chervil(store=store_url) as source:
        queue, file = source.queue("work"), io.BytesIO()
        stopped, other = queue.add_bulk([("a", 1), ("a", 2)])
        after = queue.add("a", 3, depends_on=[stopped.id])
        source.client.store.claim(["work"], 2, 60)
        assert stopped.cancel()
        export_store(source, file)
    file.seek(0)
    import_store(target, file)
    assert [target.job(each.id).state for each in (stopped, other, after)] == [
        "cancelled",
        "waiting",
        "failed",
    ]
