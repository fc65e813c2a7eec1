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
