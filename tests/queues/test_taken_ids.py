"""An id that other work has is an error, and is never taken for a repeat."""

import asyncio
from contextlib import closing

import pytest

from chervil.exceptions import DuplicateJob
from chervil.store.records import OutcomeKind
from chervil.web import Dashboard
from tests.store.sql.test_transactions import connect
from tests.support.stores import claim, settle
from tests.support.web import TOKEN, serving

CLASH = "'order-1' belongs to a job of the queue 'mail'"


@pytest.fixture
def invoices(app):
    return app.queue("invoices")


@pytest.fixture
def mail(app):
    mail = app.queue("mail")
    mail.add("send", job_id="order-1")
    return mail


def test_another_queues_id_is_refused_for_as_long_as_its_record_is_kept(app, mail, invoices):
    for _ in ("waiting", "completed"):
        with pytest.raises(DuplicateJob, match=CLASH):
            invoices.add("send", job_id="order-1")
        assert mail.add("send", job_id="order-1").is_duplicate
        if job := mail.pull():
            job.ack("sent")
    assert app.counts() == {"mail": {"completed": 1}}


def test_a_bulk_add_says_which_of_its_other_jobs_were_stored(app, mail, invoices):
    with pytest.raises(DuplicateJob, match=CLASH) as raised:
        invoices.add_bulk([{"name": "print", "job_id": f"order-{number}"} for number in (0, 1, 2, 2)])
    assert (raised.value.stored, raised.value.uncertain) == ({0: "order-0", 2: "order-2", 3: "order-2"}, {})
    assert app.counts()["invoices"] == {"waiting": 2}


@pytest.mark.parametrize(
    "flow",
    [
        {"job_id": "order-1", "children": [("line", 1)]},
        {"children": [("line", 1), {"name": "line", "job_id": "order-1"}]},
        {"job_id": "other", "children": [("line", 1), {"name": "line", "job_id": "order-1"}]},
    ],
    ids=["root", "child", "child of a named root"],
)
def test_a_flow_adds_nothing(app, mail, invoices, flow):
    with pytest.raises(DuplicateJob, match=CLASH):
        invoices.add_flow("print", **flow)
    assert "invoices" not in app.counts()


def test_of_merged_async_calls_only_the_one_that_clashes_fails(app):
    async def add_all():
        calls = [("mail", "order-1"), ("invoices", "order-1"), ("invoices", "order-2")]
        adds = [app.async_queue(queue).add("send", job_id=job_id) for queue, job_id in calls]
        return await asyncio.gather(*adds, return_exceptions=True)

    first, clash, last = asyncio.run(add_all())
    assert (first.id, type(clash), last.id) == ("order-1", DuplicateJob, "order-2")


def test_tasks_and_queues_do_not_take_each_others_ids(app, mail):
    with pytest.raises(DuplicateJob):
        app.send_task("print", task_id="order-1")
    app.send_task("print", task_id="order-2", queue="mail")
    with pytest.raises(DuplicateJob):
        app.send_task("file", task_id="order-2", queue="other")
    with pytest.raises(DuplicateJob, match="belongs to a call of the task 'print'"):
        mail.add("send", job_id="order-2")


@pytest.mark.parametrize(
    "send",
    [
        lambda app, task_id: app.send_task("print", task_id=task_id),
        lambda app, task_id: asyncio.run(app.asend_task("print", task_id=task_id)),
        lambda app, task_id: (app.signature("first") | app.signature("print")).apply_async(task_id=task_id),
    ],
    ids=["call", "async call", "workflow"],
)
def test_a_task_replaces_no_ended_job_of_a_queue_and_no_dead_letter_of_another_task(app, mail, send):
    mail.pull().ack("sent")
    store = app.client.store
    for name in ("file", "print"):
        app.send_task(name, task_id=f"dead-{name}", queue="q")
    settle(store, claim(store), OutcomeKind.FAIL)
    with pytest.raises(DuplicateJob, match=CLASH):
        send(app, "order-1")
    with pytest.raises(DuplicateJob, match="a dead letter of the task 'file'"):
        send(app, "dead-file")
    assert app.counts() == {"mail": {"completed": 1}, "q": {"failed": 2}}
    assert send(app, "dead-print").id == "dead-print"
    assert app.counts()["q"] == {"failed": 1}


@pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
def test_an_id_that_the_same_transaction_took_is_refused(app, invoices, store_url):
    app.counts()
    with closing(connect(store_url)) as connection:
        app.queue("mail").add("send", job_id="order-1", connection=connection)
        with pytest.raises(DuplicateJob, match=CLASH):
            invoices.add("print", job_id="order-1", connection=connection)
        assert app.queue("mail").add("send", job_id="order-1", connection=connection).is_duplicate
        with pytest.raises(DuplicateJob, match=CLASH):
            invoices.add_flow("print", children=[{"name": "a", "job_id": "order-1"}], connection=connection)


def test_over_http_it_is_a_conflict(app, mail):
    job = {"name": "print", "options": {"job_id": "order-1"}}
    with serving(Dashboard(app, token=TOKEN)) as http:
        one = http.post("api/queues/invoices/jobs", json=job)
        other = {"name": "print", "options": {"job_id": "order-2"}}
        many = http.post("api/queues/invoices/jobs/bulk", json={"jobs": [job, other]})
    assert (one.status_code, one.json()["error"], "stored" in one.json()) == (409, "DuplicateJob", False)
    assert (many.status_code, many.json()["stored"], many.json()["uncertain"]) == (409, {"1": "order-2"}, {})
