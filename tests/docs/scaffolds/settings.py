from django.conf import settings

from chervil import Chervil  # noqa: F401

settings.configure(CELERY_TASK_DEFAULT_QUEUE="orders")


def after(page):
    assert (page.app.conf.task_default_queue, page.app.conf.task_time_limit) == ("orders", 300)
