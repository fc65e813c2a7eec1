import json

import pytest

from tests.support.sites import AS_CELERY


@pytest.fixture
def site(new_site, sqlite_url):
    return new_site(CHERVIL_STORE_URL=sqlite_url)


def test_every_name_that_is_offered_resolves(site):
    assert site.evaluate(
        """
        import chervil.as_celery, chervil.result, celery
        from importlib import import_module
        from chervil.as_celery import FACADES, SAME

        for name, ours in SAME.items():
            assert import_module(name) is import_module(ours)
        for name, facade in FACADES.items():
            for attribute in facade.names:
                getattr(import_module(name), attribute)
        from celery import *
        assert (Celery, celery.result.AsyncResult) == (chervil.Celery, chervil.result.AsyncResult)
        assert celery.result.__name__ == celery.result.__spec__.name == "chervil.result"
        print("true")
        """
    )


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("import chervil.as_celery; from celery import bootsteps", "celery.bootsteps is an internal"),
        ("import chervil.as_celery; import celery.app.trace", "celery.app.trace is an internal"),
        ("import chervil.as_celery; from celery.utils.time import ffwd", "celery.utils.time.ffwd is an"),
        ("import celery, chervil.as_celery", "Celery itself is already imported"),
    ],
)
def test_what_cannot_work_is_an_import_error_that_says_why(site, statement, complaint):
    code = f"try:\n {statement}\nexcept ImportError as error:\n print(error)"
    assert complaint in site.run("-c", code).stdout


def test_it_holds_in_spawned_children_and_in_theirs(site):
    site.write(
        "tasks.py",
        """
        import multiprocessing
        from celery import Celery

        app = Celery("tasks")

        def library():
            return Celery.__module__

        @app.task
        def libraries():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print("Libraries:", library(), pool.apply(library), flush=True)
        """,
    )
    site.write(
        "entry.py",
        """
        import chervil.as_celery
        from celery.__main__ import main

        if __name__ == "__main__":
            main()
        """,
    )
    worker = site.start("entry", "-A", "tasks", "worker", "-c", "1", "--start-method", "spawn")
    site.launcher = AS_CELERY
    site.run("-c", "import tasks; tasks.libraries.delay()")
    worker.wait_for_log("Libraries: chervil.app.base chervil.app.base")


def test_celery_singleton(site, own_redis):
    site.write(
        "tasks.py",
        f"""
        from celery import Celery
        from celery_singleton import Singleton

        app = Celery("tasks", backend={own_redis.url!r})

        @app.task(base=Singleton)
        def index(page):
            return page
        """,
    )
    site.launcher = AS_CELERY
    send = "import json, tasks; print(json.dumps([tasks.index.delay(page).id for page in 'aab']))"
    first, repeat, other = site.evaluate(send)
    assert first == repeat != other

    site.run("-m", "chervil", "--as-celery", "-A", "tasks", "worker", "-c", "1", "--burst")
    assert site.evaluate(f"import tasks; print(int(tasks.index.AsyncResult({first!r}).get(0) == 'a'))")
    assert not {first, other} & set(site.evaluate(send))


def test_opentelemetrys_celery_instrumentation(site):
    site.write(
        "tasks.py",
        """
        from celery import Celery
        from opentelemetry.instrumentation.celery import CeleryInstrumentor
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

        provider = TracerProvider()
        lines = ConsoleSpanExporter(out=open("spans", "a"), formatter=lambda span: span.to_json(None) + "\\n")
        provider.add_span_processor(SimpleSpanProcessor(lines))
        CeleryInstrumentor().instrument(tracer_provider=provider)
        app = Celery("tasks")

        @app.task
        def outer():
            inner.delay()

        @app.task
        def inner():
            raise KeyError("lost")
        """,
    )
    site.launcher = AS_CELERY
    site.run("-c", "import tasks; tasks.outer.delay()")
    worker = site.run("-m", "chervil", "--as-celery", "-A", "tasks", "worker", "-c", "1", "--burst")

    spans = {span["name"]: span for span in map(json.loads, (site.folder / "spans").read_text().splitlines())}
    trace = [spans[f"{verb}/tasks.{task}"] for task in ("outer", "inner") for verb in ("apply_async", "run")]
    assert [span["parent_id"] for span in trace] == [
        None,
        *(span["context"]["span_id"] for span in trace[:-1]),
    ]
    assert [span["attributes"]["celery.state"] for span in trace[1::2]] == ["SUCCESS", "FAILURE"]
    assert trace[-1]["status"]["status_code"] == "ERROR"
    assert "A receiver of" not in worker.stdout + worker.stderr


def test_the_admin_pages_of_the_django_packages_load_and_list_tasks(new_site):
    site = new_site("django_celery", DJANGO_SETTINGS_MODULE="with_admin")
    site.write(
        "with_admin.py",
        """
        from proj.settings import *
        INSTALLED_APPS += [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes")]
        """,
    )
    site.launcher = AS_CELERY
    assert "shop.tasks.charge" in site.evaluate(
        """
        import django, json
        django.setup()
        from django_celery_beat.admin import TaskSelectWidget
        print(json.dumps([name for name, _ in TaskSelectWidget().choices]))
        """
    )


def test_flower_is_left_to_celery(site):
    assert "needs Celery itself" in site.run("-m", "chervil", "--as-celery", "flower", check=False).stderr
