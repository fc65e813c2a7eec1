"""Celery's further arguments, and its exchanges, on a store."""

import pydantic
import pytest
from kombu import Exchange, Queue

from chervil import Celery, Chervil, group
from chervil.client.options import JobOptions
from chervil.exceptions import ImproperlyConfigured, InvalidOption, QueueNotFound, TimeoutError
from chervil.utils import worker_direct
from chervil.worker.catalog import Catalog

MEDIA, FEEDS = Exchange("media"), Exchange("feeds", type="topic")


@pytest.fixture
def app():
    queues = [
        Queue("videos", MEDIA, routing_key="video"),
        Queue("images", MEDIA, routing_key="image"),
        Queue("imports", FEEDS, routing_key="feed.#"),
        Queue("urgent", FEEDS, routing_key="*.urgent"),
    ]
    routes = {"routed": {"exchange": "media", "routing_key": "image"}}
    with Chervil(store="sqlite:///:memory:", task_queues=queues, task_routes=routes) as app:
        yield app


@pytest.mark.parametrize(
    ("options", "queue"),
    [
        ({"exchange": "media", "routing_key": "video"}, "videos"),
        ({"exchange": FEEDS, "routing_key": "feed"}, "imports"),
        ({"exchange": "feeds", "routing_key": "mail.urgent"}, "urgent"),
        ({"queue": "urgent", "routing_key": "feed.a.b"}, "imports"),
        ({"queue": Queue("images"), "routing_key": "ignored by a direct exchange"}, "images"),
        ({"routing_key": "video"}, "default"),
        (
            {"retry": True, "retry_policy": {"max_retries": 3}, "add_to_parent": False, "retries": 0},
            "default",
        ),
    ],
)
def test_a_call_goes_where_a_broker_would_send_it(app, options, queue):
    assert app.send_task("any", **options).queue == queue


def test_routes_and_tasks_name_exchanges_too(app):
    assert app.send_task("routed").queue == "images"
    assert app.task(exchange="media", routing_key="video")(lambda: None).delay().queue == "videos"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exchange": "feeds", "routing_key": "feed.urgent"}, "imports and urgent"),
        ({"exchange": "feeds", "routing_key": "other"}, "leads to none"),
        ({"result_cls": dict}, "result_cls"),
    ],
)
def test_what_cannot_be_honoured_is_refused(app, options, words):
    with pytest.raises(InvalidOption, match=words):
        app.send_task("any", **options)
    assert app.counts() == {}


def test_missing_queues_can_be_forbidden(app):
    app.conf.task_create_missing_queues = False
    assert app.send_task("any", queue="videos").queue == "videos"
    with pytest.raises(QueueNotFound, match="vidoes"):
        app.send_task("any", queue="vidoes")


def test_a_part_of_celery_cannot_be_replaced():
    with pytest.raises(ImproperlyConfigured, match="amqp="):
        Celery(amqp="mine:AMQP")


def test_get_tells_of_states_on_the_way(project, sqlite_url):
    tasks, seen, ticks = project.load("heard", sqlite_url), [], []
    result = tasks.report.delay()
    with pytest.raises(TimeoutError):
        result.get(0.05, interval=0.01, on_interval=lambda: ticks.append(1), no_ack=False)
    assert ticks

    def on_message(message):
        seen.append((message["status"], message["result"]))
        project.open_gate("seen")

    project.worker("-c", 1)
    assert result.get(30, interval=0.01, on_message=on_message) == "done"
    assert seen == [("HALF", {"done": 1}), ("SUCCESS", "done")]


def test_a_task_names_its_shadow_and_hands_its_priority_down(app):
    app.conf.task_inherit_parent_priority = True
    child = app.task(name="child", shadow_name=lambda task, args, kwargs, options: f"child-{args[0]}")(
        lambda n: n
    )
    parent = app.task(name="parent")(lambda: child.delay_many([(1,), (2,)]).ids)
    records = app.client.records(parent.apply(priority=7).get())
    assert [(each.priority, JobOptions.decode(each.options).shadow) for each in records] == [
        (7, "child-1"),
        (7, "child-2"),
    ]
    members = app.client.records([each.id for each in group(child.s(3), child.s(4)).delay().results])
    assert [JobOptions.decode(each.options).shadow for each in members] == ["child-3", "child-4"]


def test_a_worker_has_a_direct_queue_and_can_ignore_rate_limits(project, sqlite_url):
    settings = {"worker_direct": True, "task_default_rate_limit": "1/h", "worker_disable_rate_limits": True}
    core = project.load("core", sqlite_url, **settings)
    project.worker("-c", 1, "-n", "w@here")
    assert core.add.delay_many([(1, 1)] * 3, queue=worker_direct("w@here")).get(30) == [2, 2, 2]


def test_a_coroutine_takes_models_and_its_calls_are_checked(app):
    class Order(pydantic.BaseModel):
        quantity: int

    @app.task(pydantic=True)
    async def count(order: Order) -> int:
        return order.quantity

    assert count.apply(({"quantity": "3"},)).get() == 3
    with pytest.raises(TypeError, match="order"):
        count.delay()


def test_a_task_has_the_errors_that_celerys_catch_through_it(app):
    @app.task(bind=True, max_retries=0)
    def once(self):
        try:
            self.retry()
        except self.OperationalError:
            return "unreachable"
        except self.MaxRetriesExceededError:
            return "gave up"

    assert once.apply().get() == "gave up"


def test_a_task_that_asks_for_redelivery_after_a_failure_is_refused(app):
    app.task(name="fragile", acks_late=True, acks_on_failure_or_timeout=False)(lambda: None)
    with pytest.raises(InvalidOption, match=r"fragile has acks_on_failure_or_timeout=False.*autoretry_for"):
        Catalog(app)
