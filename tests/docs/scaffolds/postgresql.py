import psycopg

from chervil import shared_task

url = "postgresql://db.example.com/shop"


@shared_task
def send_receipt(order):
    return f"receipt {order}"


def before():
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE orders (id int)")


def after(page):
    [job] = page.app.jobs()
    assert job.finished(timeout=30) == "receipt 7"
