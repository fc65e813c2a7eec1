"""The app that these adapters share, and the parts of an adapter that they have in common."""

from bench.contenders import job
from chervil import Chervil

QUEUE = "default"

_url, _, _backend = job.URL.partition(" ")
app = Chervil("bench", broker=_url, backend=_backend) if _backend else Chervil("bench", store=_url)


def worker_command(module: str, flags: str = "") -> list[str]:
    return job.command(f"chervil -A {module}:app worker {flags}")


def result(handle):
    return handle.get(timeout=job.PATIENCE)


def waiting():
    if _backend:
        return app.client.count_unstarted(QUEUE)
    return sum(states.get("waiting", 0) for states in app.counts().values())
