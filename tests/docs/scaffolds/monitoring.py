import prometheus_client
import sentry_sdk

from chervil import Chervil

app = Chervil("shop")
dsn = ""  # nothing is sent


def before():
    app.queue("emails").add("welcome", None)


def after(page):
    assert b'chervil_messages_published_total{queue="emails"} 1' in prometheus_client.generate_latest()
    assert sentry_sdk.get_client().get_integration(page.ChervilIntegration)
