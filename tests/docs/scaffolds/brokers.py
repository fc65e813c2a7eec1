from chervil import shared_task


@shared_task
def double(x):
    return 2 * x


def after(page):
    assert double.delay(2).get(timeout=30) == 4
