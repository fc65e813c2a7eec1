"""An app of Celery's own on its way from a broker to a store, and what keeps its workflows whole on each."""

import gc
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from contextlib import ExitStack

import pytest
from celery import Celery, chord
from kombu import Connection, Queue
from redis import Redis

from chervil.contrib.celery.records import client_of, store_app
from tests.support.brokers import MemcachedServer, MotoServer
from tests.support.project import ROOT, Project, WorkerProcess
from tests.support.servers import HOST, RedisServer, free_port
from tests.support.waiting import wait_until

APP = "tests.apps.celery_on_store"
SCRIPTS = "tests.frameworks.scripts"


def outcome(result):
    return result.get(timeout=40, propagate=False, interval=0.02)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """One worker on a store and on the old Redis. `old` sends as a process on the old settings does."""
    folder = tmp_path_factory.mktemp("moving")
    with RedisServer() as server, pytest.MonkeyPatch.context() as monkeypatch:
        project = Project(folder, monkeypatch)
        own = {"new_store": f"sqlite:///{folder}/jobs.db", "result_backend": server.url}
        tasks = project.load("celery_on_store", server.url, **own)
        tasks.old = Celery("old", broker=server.url, backend=server.url, set_as_current=False)
        tasks.project, tasks.redis = project, Redis.from_url(server.url)
        tasks.worker = project.worker("-c", 2, "-n", "both@here")
        yield tasks
        project.close()
        store_app(tasks.app).close()
        gc.collect()  # a result of Celery's unsubscribes as it is freed
        for app in (tasks.app, tasks.old):
            app.backend.result_consumer.cancel_for = lambda task_id: None


def test_one_worker_serves_the_store_and_the_old_broker(shop):
    new, old = shop.add.delay(1, 2), shop.old.send_task("add", (3, 4))
    assert (outcome(new), outcome(old)) == (3, 7)
    assert 0 < shop.redis.ttl(f"celery-task-meta-{old.id}") <= 86_400
    assert outcome(shop.old.send_task("retry_twice", (0.05,))) == 2
    header = [shop.old.signature("add", (n, n)) | shop.old.signature("add", (1,)) for n in range(3)]
    assert outcome(chord(header, app=shop.old)(shop.old.signature("total"))) == 9
    for app in (shop.app, shop.old):
        assert app.control.ping(["both@here"], timeout=20) == [{"both@here": {"ok": "pong"}}]


def test_new_tasks_go_to_the_store_and_a_purge_covers_both(shop):
    new = shop.add.apply_async((1, 1), queue="idle", ignore_result=True)
    shop.old.send_task("add", (1, 1), queue="idle", ignore_result=True)
    assert client_of(shop.app).records([new.id])[0].queue == "idle"
    assert shop.redis.llen("idle") == 1
    with shop.app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge("idle") == 2


def test_a_pause_holds_the_old_brokers_messages_too(shop):
    queue = store_app(shop.app).queue("celery")
    queue.pause()
    try:
        held = shop.old.send_task("add", (50, 1))
        shop.old.control.add_consumer("other", destination=["both@here"], reply=True, timeout=20)
        assert outcome(shop.old.send_task("add", (1, 1), queue="other")) == 2
        wait_until(lambda: shop.redis.llen("celery") == 1)
        assert not shop.project.ledger("add", 50)
    finally:
        queue.resume()
    assert outcome(held) == 51


def test_a_batched_result_overwrites_no_success(shop):
    first = shop.old.send_task("add", (1, 1))
    assert outcome(first) == 2
    shop.old.send_task("add", (40, 2), task_id=first.id)
    shop.project.wait_for("add", 40)
    wait_until(lambda: not shop.redis.exists("unacked"))
    assert json.loads(shop.redis.get(f"celery-task-meta-{first.id}"))["result"] == 2


def test_a_receiver_of_task_postrun_finds_the_result_stored(shop):
    result = shop.old.send_task("watched")
    assert shop.project.wait_for("postrun", result.id)[0].state == "SUCCESS"


@pytest.mark.parametrize("command", ["broker replay", "retry"])
def test_a_replay_forgets_the_old_failure(shop, command):
    gate = command.replace(" ", "-")
    result = (shop.app if command == "retry" else shop.old).send_task("fail_then_wait", (gate,))
    assert isinstance(outcome(result), ValueError)
    if command == "retry":
        wait_until(lambda: client_of(shop.app).records([result.id])[0].state == "failed")
    else:
        wait_until(lambda: shop.redis.llen("celery.dead"))
    replay = [sys.executable, "-m", "chervil", "-A", APP, *command.split(), result.id]
    subprocess.run(replay, cwd=ROOT, check=True, timeout=60)
    assert shop.app.AsyncResult(result.id).state == "PENDING"
    shop.project.open_gate(gate)
    # Not get(): Celery's Redis backend may still hold the announcement of the failure in this process.
    wait_until(shop.app.AsyncResult(result.id).successful)
    assert shop.app.AsyncResult(result.id).result == gate


def test_a_member_that_dies_as_it_sends_the_body_sends_it_again(shop):
    whole = chord([shop.old.signature("add", (1, 1))], app=shop.old)(shop.old.signature("fatal_total"))
    assert outcome(whole) == 2
    assert shop.project.ledger("died", "fatal_total")


def test_redis_counts_a_member_that_runs_again_once(shop):
    member, idle = shop.old.signature("die_after"), shop.old.signature("add", (1, 1), queue="never")
    member_id, whole = member.freeze().id, chord([member, idle], app=shop.old)(shop.old.signature("total"))
    shop.project.wait_for("postrun", member_id, count=2)
    assert shop.redis.zcard(f"celery-taskset-meta-{whole.parent.id}.j") == 1
    assert whole.state == "PENDING"


def test_an_outage_around_a_task_is_no_failure(shop):
    chained = (shop.old.signature("add", (2, 2)) | shop.old.signature("cut_once")).delay()
    retried, own = shop.app.send_task("cut_retry"), shop.old.send_task("own_outage")
    assert (outcome(chained), outcome(retried)) == (4, "retried")
    assert isinstance(outcome(own), ConnectionError)
    assert len(shop.project.ledger("own_outage")) == 1
    assert outcome(shop.old.send_task("cut_backend")) == "kept"


def test_an_outage_as_a_chord_is_joined_does_not_fail_it(shop):
    whole = chord([shop.old.signature("add", (1, 1))], app=shop.old)(shop.old.signature("cut_total"))
    assert outcome(whole) == 2
    assert len(shop.project.ledger("cut_total")) == 1


ONLY_COUNT = ["memcached", "django-db", "dynamodb"]


@pytest.fixture
def backend(request, project, redis_server, sqlite_url, monkeypatch):
    """Gives the app the result backend that the test names."""
    with ExitStack() as stack:
        backend = request.param
        if request.param in ("memcached", "redis"):
            backend = stack.enter_context(MemcachedServer() if backend == "memcached" else RedisServer()).url
        if request.param == "dynamodb":
            for name, value in MotoServer.VARIABLES:
                monkeypatch.setenv(name, value)
            backend = f"dynamodb://testing:testing@localhost:{stack.enter_context(MotoServer()).port}"
            # This makes the table, which two processes of Celery's cannot do at once.
            Celery(broker=redis_server.url, backend=backend, set_as_current=False).backend.get("any")
        own = {"task_default_queue": uuid.uuid4().hex, "broker_transport": None, "result_backend": backend}
        project.configure(sqlite_url) if backend == "store" else project.configure(redis_server.url, **own)
        yield


def start_worker(project, script):
    command = [
        sys.executable,
        "-m",
        "chervil",
        "-A",
        f"{SCRIPTS}.{script}",
        "worker",
        "-c1",
        "--without-mingle",
    ]
    log = project.folder / f"worker-{len(project.workers)}.log"
    project.workers.append(WorkerProcess(command, log, dict(os.environ)))
    return project.workers[-1]


def run_with_its_worker(project, script):
    start_worker(project, script)
    return json.loads(
        subprocess.check_output([sys.executable, "-m", f"{SCRIPTS}.{script}"], cwd=ROOT, timeout=90)
    )


@pytest.mark.parametrize("backend", ONLY_COUNT, indirect=True)
def test_a_backend_that_only_counts_finishes_each_chord_once(project, backend):
    cases = ["before its count", "after its count", "as it sends the body", "outage", "lost reply"]
    assert run_with_its_worker(project, "counted_chords") == dict.fromkeys(cases, 3)
    assert sorted(project.keys("body")) == sorted(cases)


@pytest.mark.parametrize("backend", ["redis", "store", "memcached", "django-db"], indirect=True)
def test_a_chord_hears_of_its_members_failure_through_an_outage_or_a_death(project, backend):
    errors = run_with_its_worker(project, "failing_chords")
    assert len(errors) == 6
    assert {case: error for case, error in errors.items() if "ValueError" not in error} == {}
    project.wait_for("errback", "outage-as-its-errback-is-sent")


@pytest.mark.parametrize("backend", ["redis", "store", "memcached", "django-db"], indirect=True)
@pytest.mark.parametrize("case", ["once it has counted", "as it sends the body"])
def test_a_member_that_its_worker_stops_counts_once(project, backend, case):
    worker = start_worker(project, "stopped_chords")
    command = [sys.executable, "-m", f"{SCRIPTS}.stopped_chords", case]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as sender:
        project.wait_for("stuck")
        worker.signal(signal.SIGQUIT)
        worker.wait()
        start_worker(project, "stopped_chords")
        assert json.loads(sender.communicate(timeout=60)[0]) == 3
    assert project.keys("total") == [[1, 2]]
    assert project.keys("redelivered").count(True) == 1


def test_handing_back_keeps_the_whole_message(project, redis_server, sqlite_url):
    queue = uuid.uuid4().hex
    tasks = project.load("celery_on_store", redis_server.url, new_store=sqlite_url, task_default_queue=queue)
    (tasks.add.s(1, 2).set(serializer="pickle") | tasks.add.s(4)).delay()
    member = chord([tasks.add.s(1, 1)])(tasks.total.s()).parent[0]
    store_app(tasks.app).close()
    command = [sys.executable, "-m", "chervil", "-A", APP, "broker", "hand-back"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert f"left in the store: add[{member.id}]" in ran.stdout
    with Connection(redis_server.url) as connection:
        message = connection.SimpleQueue(queue, accept=["pickle"]).get(timeout=20)
        args, _, following = message.payload
        message.ack()
    assert (message.headers["task"], args, len(following["chain"])) == ("add", (1, 2), 1)


def test_rabbitmq_confirms_what_a_task_sends(project, rabbit):
    queue = uuid.uuid4().hex
    own = {"task_default_queue": queue, "broker_transport": None, "result_backend": None}
    tasks = project.load("celery_on_store", rabbit.url, **own)
    with tasks.app.connection_for_write() as connection:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        Queue(f"{queue}-full", queue_arguments=full)(connection).declare()
    project.worker("-c", 1, "--without-mingle")
    tasks.send_to.delay(f"{queue}-full")
    assert project.wait_for("sent")[0].key == "MessageNacked"


def test_flower_watches_a_store(project, sqlite_url):
    tasks, port = project.load("celery_on_store", sqlite_url, task_send_sent_event=True), free_port()
    project.worker("-c", 1, "-n", "w@here", "-E")
    command = [sys.executable, "-m", "celery", "-A", APP, "flower", f"--address={HOST}", f"--port={port}"]
    environment = os.environ | {"FLOWER_UNAUTHENTICATED_API": "true"}
    project.workers.append(flower := WorkerProcess(command, project.folder / "flower.log", environment))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def api(path, body=None):
        assert flower.is_alive, flower.log
        try:
            with opener.open(f"http://{HOST}:{port}/api/{path}", body, timeout=30) as response:
                return json.load(response)
        except urllib.error.URLError:
            return {}

    wait_until(lambda: api("workers?status=1").get("w@here"), 60, lambda: flower.log)
    wait_until(lambda: "add" in api("workers?refresh=1").get("w@here", {}).get("registered", ()))
    sent = api("task/async-apply/add", b'{"args": [20, 22]}')["task-id"]
    wait_until(lambda: api(f"task/info/{sent}").get("result") == "42")
    delayed = tasks.add.apply_async((1, 1), countdown=600)
    wait_until(lambda: api(f"task/info/{delayed.id}").get("state") == "PENDING")
    assert api("queues/length") == {"active_queues": [{"name": "celery", "messages": 1}]}
    assert api(f"task/revoke/{delayed.id}", b"")
    wait_until(lambda: api(f"task/info/{delayed.id}").get("state") == "REVOKED")
    store_app(tasks.app).close()


def test_a_send_joins_atomic_on_postgresql(project, postgres_server):
    name, server = "tests.frameworks.scripts.celery_in_atomic", postgres_server
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": server.new_database().rpartition("/")[2]}
    database |= {"USER": server.user, "PASSWORD": server.password, "HOST": HOST, "PORT": server.port}
    environment = os.environ | {"DATABASE": json.dumps(database)}
    command = [sys.executable, "-m", "chervil", "-A", name, "worker", "-c1"]
    project.workers.append(WorkerProcess(command, project.folder / "worker.log", environment))
    printed = subprocess.check_output([sys.executable, "-m", name], cwd=ROOT, env=environment, timeout=90)
    assert json.loads(printed) == {"results": [3, 4], "stored": [False, False, False]}
