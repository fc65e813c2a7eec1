"""Whole suites, as users write them."""

import pytest

from tests.support.sites import AS_CELERY

CELERYS_SUITE = """
    import pytest

    @pytest.fixture(scope="session")
    def celery_config():
        return {"broker_url": "memory://", "result_backend": "cache+memory://", "task_default_queue": "own"}

    @pytest.mark.celery(timezone="Asia/Tokyo")
    def test_a_worker_runs_the_task(celery_app, celery_worker):
        @celery_app.task
        def multiply(x, y):
            return x * y

        celery_worker.reload()
        assert multiply.delay(4, 4).get(timeout=20) == 16
        assert (celery_app.conf.timezone, celery_app.conf.task_default_queue) == ("Asia/Tokyo", "own")
        print("Library:", type(celery_app).__module__)
"""


def run_suite(site, *options):
    return site.run("-m", "pytest", "-qs", "--strict-markers", "-p", "no:hypothesispytest", *options).stdout


@pytest.mark.parametrize(
    ("launcher", "library"), [((), "celery"), (AS_CELERY, "chervil")], ids=["own", "ours"]
)
def test_celerys_fixtures(new_site, launcher, library):
    site = new_site()
    site.launcher = launcher
    site.write("conftest.py", 'pytest_plugins = ["celery.contrib.pytest"]')
    site.write("test_it.py", CELERYS_SUITE)
    assert f"Library: {library}." in run_suite(site)


def test_a_suite_that_does_not_use_the_plugin_imports_nothing(new_site):
    site = new_site()
    site.write(
        "test_it.py",
        """
        import sys

        def test_it():
            assert [name for name in sys.modules if "chervil" in name] == ["pytest_chervil"]
        """,
    )
    assert "1 passed" in run_suite(site)


def test_a_django_suite_runs_jobs_inside_its_own_transaction(new_site):
    site = new_site("django_native", DJANGO_SETTINGS_MODULE="mysite.settings")
    site.run("manage.py", "migrate")
    site.write(
        "test_it.py",
        """
        from django.db import transaction

        def test_it(chervil_sandbox):
            from notes.tasks import count_words, write

            with transaction.atomic():
                result = write("one two")
                chervil_sandbox.assert_enqueued(count_words, 1)
                chervil_sandbox.run_until_idle()
                assert result.get(0) == 2
        """,
    )
    assert "1 passed" in run_suite(site, "-o", "chervil_app=chervil.contrib.django.app")
