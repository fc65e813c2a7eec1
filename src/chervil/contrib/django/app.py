"""An app for a Django project that has none of its own: `chervil -A chervil.contrib.django.app worker`.

It reads the `CHERVIL_` settings, and keeps its jobs in the default database unless they name a store.
"""

from chervil.app import Chervil

app = Chervil("django", config_source="django.conf:settings", namespace="CHERVIL", set_as_current=False)
app.autodiscover_tasks()


@app.on_after_configure.connect
def _fall_back_on_the_database(**_: object) -> None:
    if app.conf.store_url is None and app.conf.broker_url is None:
        app.conf.store_url = "django://"
