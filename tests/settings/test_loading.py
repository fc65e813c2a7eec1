"""Each test runs on real Celery too, which so judges what is expected."""

import celery
import pydantic
import pytest

import chervil


@pytest.fixture(params=[chervil, celery], ids=["chervil", "celery"])
def new_app(request):
    return lambda **arguments: request.param.Celery("shop", set_as_current=False, **arguments)


@pytest.fixture
def config_module(tmp_path, monkeypatch):
    (tmp_path / "shop_config.py").write_text("task_default_queue = 'from_module'\nown_key = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    return "shop_config"


def test_what_is_set_wins_over_added_defaults_and_those_over_what_is_loaded(new_app):
    app = new_app(changes={"task_time_limit": 1})
    app.config_from_object({"task_time_limit": 2, "task_soft_time_limit": 2, "worker_concurrency": 2})
    app.add_defaults(lambda: {"task_soft_time_limit": 3, "task_time_limit": 3})
    conf = app.conf
    assert (conf.task_time_limit, conf.task_soft_time_limit, conf.worker_concurrency) == (1, 3, 2)


def test_old_names_can_be_set_and_read(new_app):
    app = new_app()
    app.conf.update(CELERY_ALWAYS_EAGER=True, BROKER_URL="redis://127.0.0.1:1", DATABASE_URL="the site's")
    assert (app.conf.task_always_eager, app.conf.broker_url) == (True, "redis://127.0.0.1:1")
    assert app.conf.CELERY_TASK_SERIALIZER == "json"
    assert app.conf.DATABASE_URL == "the site's"


def test_a_namespace_wins_and_djangos_zone_is_used(new_app):
    app = new_app(namespace="CELERY")
    app.config_from_object(
        {"CELERY_BEAT_SCHEDULE": {"a": 1}, "CELERYBEAT_SCHEDULE": {}, "TIME_ZONE": "Asia/Tokyo"}
    )
    assert app.conf.beat_schedule == {"a": 1}
    assert app.now().tzname() == "JST"


def test_a_module_is_named_by_a_variable(new_app, config_module, monkeypatch):
    app = new_app()
    app.config_from_envvar("SHOP_SETTINGS", silent=True)
    with pytest.raises(Exception, match="SHOP_SETTINGS"):
        app.config_from_envvar("SHOP_SETTINGS")
    monkeypatch.setenv("SHOP_SETTINGS", config_module)
    app.config_from_envvar("SHOP_SETTINGS")
    assert (app.conf.task_default_queue, app.conf.own_key) == ("from_module", 7)
    monkeypatch.setenv("CELERY_CONFIG_MODULE", config_module)
    assert new_app().conf.task_default_queue == "from_module"


def test_a_producer_hears_on_after_configure_once(new_app):
    app, heard = new_app(), []
    app.on_after_configure.connect(lambda sender, **_: heard.append(sender), weak=False)
    assert heard == []
    assert app.conf.task_serializer == "json"
    assert heard == [app]
    app.finalize()
    assert heard == [app]


class Annotator:
    def annotate(self, task):
        return {"time_limit": 9} if task.name.endswith("other") else None


def test_annotations_set_attributes_and_wrap_methods(new_app):
    def doubling(run):
        return lambda task, *args, **kwargs: 2 * run(task, *args, **kwargs)

    app = new_app()
    by_name = {
        "add": {"rate_limit": "10/s", "max_retries": 1, "@__call__": doubling},
        "*": {"max_retries": 5},
    }
    app.config_from_object({"task_annotations": [by_name, Annotator()]})

    @app.task(name="add", shared=False)
    def add(x, y):
        return x + y

    @app.task(shared=False)
    def other():
        pass

    assert (add.rate_limit, add.max_retries, add.time_limit, add(1, 2)) == ("10/s", 5, None, 6)
    assert (other.rate_limit, other.max_retries, other.time_limit) == (None, 5, 9)


class Order(pydantic.BaseModel):
    quantity: int


def test_pydantic_models_are_validated_and_dumped(new_app):
    app = new_app()

    @app.task(pydantic=True, bind=True, shared=False)
    def double(self, order: Order, gift: Order | None = None) -> Order:
        return Order(quantity=order.quantity * 2 + (gift.quantity if gift else 0))

    @app.task(pydantic=True, pydantic_strict=True, shared=False)
    def strict(order: Order) -> int:
        return order.quantity

    assert double.apply(({"quantity": "2"},), {"gift": None}).get() == {"quantity": 4}
    assert double.apply(({"quantity": 2}, {"quantity": 1})).get() == {"quantity": 5}
    assert isinstance(strict.apply(({"quantity": "2"},)).result, pydantic.ValidationError)


def test_strict_typing_can_be_turned_off(new_app):
    def one(x):
        return x

    with pytest.raises(TypeError, match="argument"):
        new_app().task(one, shared=False).apply_async()
    assert new_app(strict_typing=False).task(one, shared=False).typing is False
