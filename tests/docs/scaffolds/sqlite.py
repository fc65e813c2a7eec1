import sqlite3
from contextlib import closing

from chervil import shared_task


@shared_task
def send_receipt(order):
    return order


def before():
    with closing(sqlite3.connect("jobs.db")) as connection:
        connection.execute("CREATE TABLE orders (id int)")


def after(page):
    assert [job.finished(timeout=30) for job in page.app.jobs()] == [7]
