from chervil import Chervil

app = Chervil("shop")
imports, reports, emails = map(app.queue, ("imports", "reports", "emails"))
data = {}


@app.task
def sync(version): ...


def after(page):
    assert imports.add("sync", {}, unique_key="shop-7").is_duplicate
    assert emails.get_limits().concurrency == 20
