from chervil import Chervil

app = Chervil("shop")
task_id = "report-7"


@app.task
def report(): ...


def before():
    report.delay().get(timeout=30)
    report.apply_async(task_id=task_id, countdown=3600)


def after(page):
    assert app.job(task_id).state == "cancelled"
