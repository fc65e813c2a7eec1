import pytest


@pytest.mark.parametrize(("command", "force"), [("worker", False), ("worker", True), ("beat", True)])
def test_a_failed_django_setup_ends_the_command(new_site, sqlite_url, command, force):
    site = new_site(DJANGO_SETTINGS_MODULE="settings", CHERVIL_STORE_URL=sqlite_url)
    site.write("settings.py", "SECRET_KEY = 'key'\nINSTALLED_APPS = ['missing_app']")
    site.write(
        "proj.py",
        f"""
        from chervil import Celery
        app = Celery("proj")
        app.autodiscover_tasks(["json"], force={force})
        """,
    )
    process = site.start("chervil", "-A", "proj", command, ready="missing_app")
    assert process.wait() == 1
    assert " ready." not in process.log


def test_a_handlers_broken_connection_does_not_reach_the_next_job(new_site, sqlite_url):
    site = new_site(DJANGO_SETTINGS_MODULE="settings", CHERVIL_STORE_URL=sqlite_url)
    site.write(
        "settings.py", "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': 'db'}}"
    )
    site.write(
        "proj.py",
        """
        from asgiref.sync import sync_to_async
        from chervil import Chervil
        from django.db import connection

        def query(job):
            connection.cursor().execute("SELECT 1")
            connection.connection.close()  # as a restart of the database would

        async def await_query(job):
            await sync_to_async(query)(job)

        app = Chervil("proj")
        app.queue("plain").process(query)
        app.queue("awaited").process(await_query)
        app.queue("batched").process(batch_size=1)(query)
        """,
    )
    site.start("chervil", "-A", "proj", "worker", "-c", "1")
    site.run(
        "-c",
        "from proj import app\n"
        "for name in [*app.handlers] * 3: app.queue(name).add('query', max_attempts=1).finished(timeout=20)",
    )
