"""examples/django_celery was written for Celery, which is the judge of what it should do."""

import shutil

import pytest

from tests.support.servers import RedisServer
from tests.support.sites import AS_CELERY

APP = ("-A", "proj")
WORKER = ("worker", "-c", "2", "-Q", "celery,mail", "-l", "info")


@pytest.fixture
def new_shop(new_site):
    migrated = []

    def new_shop(redis, **environment):
        site = new_site(
            "django_celery", REDIS_URL=redis.url, DJANGO_SETTINGS_MODULE="proj.settings", **environment
        )
        if not migrated:
            site.run("manage.py", "migrate")
            migrated.append(shutil.copy(site.folder / "db.sqlite3", site.folder.parent / "migrated"))
        shutil.copy(migrated[0], site.folder / "db.sqlite3")
        return site

    return new_shop


def test_one_project_gives_the_same_results_three_ways(new_shop, sqlite_url):
    def observe(command, **environment):
        with RedisServer() as redis:
            site = new_shop(redis, **environment)
            site.launcher = AS_CELERY if "--as-celery" in command else ()
            worker = site.start(*command, *APP, *WORKER, "-B")
            seen = site.script("shopping")
            assert "shop.tasks.charge[" in next(line for line in worker.log.splitlines() if "Charged" in line)
            site.close()
            return seen.pop("library"), seen.pop("rows"), seen

    library, rows, seen = observe(["celery"])
    assert (library, len(rows)) == ("celery", 4)
    assert seen["paid"] == [True, False]
    assert seen["outcomes"] == [
        {"state": "SUCCESS", "result": "Decimal('19.90')"},
        {"state": "FAILURE", "result": "CardDeclined('over the limit')"},
        {"state": "SUCCESS", "result": "Decimal('5019.90')"},
    ]
    assert "receipt for order 1 of acme, through mail" in seen["events"]

    assert observe(["chervil", "--as-celery"]) == ("chervil", rows, seen)
    assert observe(["chervil", "--as-celery"], CHERVIL_STORE_URL=sqlite_url) == ("chervil", rows, seen)


def test_with_no_broker_every_ending_gets_its_row_and_old_rows_go(new_shop, own_redis, sqlite_url):
    site = new_shop(own_redis, CHERVIL_STORE_URL=sqlite_url)
    site.launcher = AS_CELERY
    with (site.folder / "proj/settings.py").open("a") as settings:
        settings.write("del CELERY_BROKER_URL\nCELERY_IMPORTS = ['endings']\n")
    site.write(
        "endings.py",
        """
        import time
        from celery import shared_task

        @shared_task
        async def awaited(): return 7
        @shared_task(ignore_result=True)
        def ignored(): pass
        @shared_task(time_limit=0.2, ignore_result=True, store_errors_even_if_ignored=True)
        def slow(): time.sleep(60)
        @shared_task(bind=True)
        def again(self): self.retry(countdown=600)
        """,
    )
    start = "import django, json; django.setup(); from django_celery_results.models import TaskResult as Row"
    age = "Row.objects.create(task_id='old', task_name='old'); Row.objects.update(date_done='2020-01-01')"
    site.run("-c", f"{start}; {age}")
    site.start("chervil", "--as-celery", *APP, "worker", "-c", "1")
    site.evaluate(
        f"""
        {start}
        from endings import *
        from tests.support.waiting import wait_until
        for task in (ignored, awaited, slow, again):
            task.delay()
        rows = lambda: dict(Row.objects.values_list("task_name", "status"))
        wanted = {{"endings.awaited": "SUCCESS", "endings.slow": "FAILURE", "endings.again": "RETRY"}}
        wait_until(lambda: rows() == wanted, 40, rows)
        print(1)
        """
    )


@pytest.mark.parametrize("has_store", [True, False], ids=["store", "broker"])
def test_database_schedules_fire_once_with_two_schedulers(new_shop, own_redis, sqlite_url, has_store):
    site = new_shop(own_redis, **({"CHERVIL_STORE_URL": sqlite_url} if has_store else {}))
    site.launcher, chervil = AS_CELERY, ("chervil", "--as-celery", *APP)
    scheduler = ("--scheduler", "django_celery_beat.schedulers:DatabaseScheduler")
    first = site.start(*chervil, "beat", "-l", "info", *scheduler).wait_for_log("Schedules now come from")
    second = site.start(*chervil, *WORKER, "-c", "1", "-B", "--start-method", "spawn", *scheduler)

    assert site.script("admin_schedules") == {
        "once": 1,
        "later": 0,
        "paused": 0,
        "yearly": ["0", "3", "29", "2", "Europe/Berlin"],
    }
    assert "'misfit' cannot be sent" in first.log
    assert "Schedule 'stock' sent" not in second.log
    assert first.stop() == 0
    second.wait_for_log("Schedule 'stock' sent")


def test_celery_and_chervil_share_django_dbs_groups_and_expire_its_rows(new_shop, own_redis):
    site = new_shop(own_redis)
    start = "import django; django.setup(); from proj import celery_app as app; "
    save = "app.GroupResult({0!r}, [app.AsyncResult('{0}-member')]).save()"
    site.run("-c", start + save.format("theirs") + "; app.backend.store_result('old', 1, 'SUCCESS')")
    site.launcher = AS_CELERY
    assert site.evaluate(
        f"""
        {start}{save.format("ours")}
        from django_celery_results.models import TaskResult
        assert app.GroupResult.restore("theirs")[0].id == "theirs-member"
        before = app.AsyncResult("old").get(timeout=10)
        TaskResult.objects.update(date_done="2020-01-01T00:00Z")
        app.client.broker.backend.remove_expired()
        print([before, TaskResult.objects.count()])
        """
    ) == [1, 0]
    site.launcher = ()
    assert site.run("-c", start + "print(app.GroupResult.restore('ours')[0].id)").stdout == "ours-member\n"


@pytest.mark.parametrize("launcher", [(), AS_CELERY], ids=["celery", "chervil"])
def test_override_settings_reaches_an_app_that_is_in_use(new_site, launcher):
    site = new_site("django_celery", DJANGO_SETTINGS_MODULE="proj.settings")
    site.launcher = launcher
    assert site.evaluate(
        """
        import django; django.setup()
        from django.test import override_settings
        from proj import celery_app as app

        @app.task
        def double(x): return 2 * x

        seen = [app.conf.task_time_limit]
        with override_settings(CELERY_TASK_ALWAYS_EAGER=True, CELERY_TASK_TIME_LIMIT=5):
            assert app.conf.task_always_eager
            seen += [app.conf.task_time_limit, double.delay(4).result]
        print([*seen, app.conf.task_time_limit, int(app.conf.task_always_eager)])
        """
    ) == [60, 5, 8, 60, 0]
