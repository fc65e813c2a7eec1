"""`doctor` and the worker find what a change of imports left behind."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("celery")

APP = """
from {} import Celery
app = Celery("proj", include=["proj.tasks", "other.tasks"])
app.config_from_object("proj.config")
"""
CONFIG = """
from celery.schedules import crontab
broker_url = store_url = {url!r}
broker_transport = "chervil.contrib.celery:Transport"
beat_schedule = {{"nightly": {{"task": "proj.tasks.add", "schedule": crontab(hour=3)}}}}
"""
TASKS = """
from celery.exceptions import SoftTimeLimitExceeded
from proj.app import app
@app.task
def add(): ...
"""


@pytest.fixture
def doctor(app, tmp_path):
    app.queue("celery").pause()  # which creates the store

    def run(library, *flags, words=("doctor",)):
        config = CONFIG.format(url=app.conf.store_url)
        files = {
            "proj/app.py": APP.format(library),
            "proj/config.py": config if library == "celery" else config.replace("broker_url = ", ""),
            "proj/tasks.py": TASKS,
            "other/tasks.py": "from celery import shared_task\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-m", "chervil", *flags, "-A", "proj.app", *words]
        environment = {name: value for name, value in os.environ.items() if name != "CHERVIL_STORE_URL"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_imports_that_are_left_are_named(doctor):
    ran = doctor("chervil")
    assert ran.returncode == 1
    assert "The schedule 'nightly' is not valid" in ran.stdout
    assert "proj.config, line 2, imports celery.schedules," in ran.stdout
    assert "proj.tasks, line 2, imports celery.exceptions," in ran.stdout
    assert "other.tasks, line 1, imports celery," in ran.stdout
    assert "crontab: kept" not in ran.stdout


def test_a_worker_names_them_too(doctor):
    ran = doctor("chervil", words=("worker", "--burst", "-c1"))
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "proj.tasks, line 2, imports celery.exceptions," in ran.stderr


def test_they_are_right_under_as_celery(doctor):
    ran = doctor("chervil", "--as-celery")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "Valid schedules: 1." in ran.stdout
    assert "imports celery" not in ran.stdout


def test_the_store_of_celerys_own_app_is_checked(doctor):
    ran = doctor("celery")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "1 registered." in ran.stdout
    assert "Live workers: 0." in ran.stdout
    assert "imports celery" not in ran.stdout


def test_schedules_says_who_has_the_beat_schedule_of_celerys_own_app(doctor):
    ran = doctor("celery", words=("schedules",))
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "`celery beat` keeps and fires its beat_schedule" in ran.stdout


def test_schedules_says_when_a_beat_schedule_appears(app, chervil):
    app.queue("work").pause()  # which creates the store
    assert "appear once `chervil beat` has run" in chervil("--store", app.conf.store_url, "schedules")
