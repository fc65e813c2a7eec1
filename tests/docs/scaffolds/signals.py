from chervil import Chervil

app = Chervil("shop")


@app.task(bind=True, name="shop.charge")
def charge(self):
    return self.request.get("request_id")


def current_request_id():
    return "request-7"


def after(page):
    assert charge.delay().get(timeout=30) == "request-7"
