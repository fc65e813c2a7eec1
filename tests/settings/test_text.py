"""Settings that are given as text, as those from the environment are."""

import pytest

from chervil import Celery
from chervil.exceptions import ImproperlyConfigured


def by_keyword(settings):
    return Celery(set_as_current=False, **settings).conf


def by_object(settings):
    app = Celery(set_as_current=False)
    app.config_from_object(
        {f"CELERY_{key.upper()}": text for key, text in settings.items()}, namespace="CELERY"
    )
    return app.conf


@pytest.mark.parametrize("configured", [by_keyword, by_object])
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("task_always_eager", "False", False),
        ("task_always_eager", " TRUE\n", True),
        ("task_acks_late", "0", False),
        ("verify_signatures", "", True),
        ("broker_use_ssl", "off", False),
        ("worker_concurrency", "4", 4),
        ("task_time_limit", "1.5", 1.5),
        ("result_expires", "None", None),
        ("result_expires", "60", 60),
        ("accept_content", "json, pickle", ("json", "pickle")),
        ("accept_content", '["json"]', ["json"]),
        ("broker_transport_options", '{"visibility_timeout": 5}', {"visibility_timeout": 5}),
        ("task_default_queue", "1", "1"),
        ("shop_is_open", "False", "False"),
    ],
)
def test_text_is_read_as_the_settings_type(configured, key, text, value):
    read = configured({key: text})[key]
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize("configured", [by_keyword, by_object])
@pytest.mark.parametrize("key", ["task_always_eager", "worker_concurrency", "broker_transport_options"])
def test_other_text_is_refused_and_not_shown(configured, key):
    with pytest.raises(ImproperlyConfigured, match=key) as caught:
        configured({key: "hunter2"})[key]
    assert "hunter2" not in str(caught.value)
