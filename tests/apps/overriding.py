"""Tasks that override sending, and tasks that stop what follows them."""

from chervil import Task
from chervil.exceptions import Ignore
from tests.support.inside import make_app, note

app = make_app()
deferred = []


class Guarded(Task):
    """Adds a header and a first argument, declines calls with `skip`, and puts off those with `later`."""

    def apply_async(self, args=None, kwargs=None, **options):
        kwargs = dict(kwargs or {})
        if kwargs.get("skip"):
            return None
        options["headers"] = {"sent": options.get("retries", 0) + 1}
        args = args if options.get("retries") else ("acme", *args)
        send = super().apply_async
        if kwargs.pop("later", False):
            return deferred.append(lambda: send(args, kwargs, **options))
        return send(args, kwargs, **options)


@app.task(base=Guarded, bind=True)
def guarded(self, *args, skip=False, later=False, retry=False):
    if retry and not self.request.retries:
        raise self.retry(countdown=0)
    return [*args, self.request.headers["sent"]]


@app.task(bind=True)
def step(self, *_, name, clears=None, ignores=False, into=None):
    note("ran", name)
    if clears:
        setattr(self.request, clears, None)
    if ignores:
        raise Ignore
    if into:
        self.replace(into)
    return name
