"""The app under test, and the witness that every one of its tasks runs under."""

import os
import time
from typing import Any, Self

from chaos import ledger
from chervil import Chervil
from chervil.app.request import running_request

LEASE = 3.0  # a fifth of the default, so that many leases run out in a few minutes
QUEUES = ("default", "other", "flows", "batches", "tenants")
WORKER_VARIABLE = "CHAOS_WORKER"

app = Chervil("chaos", include=["chaos.kinds"], worker_lease=LEASE)

_WORKER = int(os.environ.get(WORKER_VARIABLE, 0))


class Witness:
    """Writes the start and the finish of one run to the ledger."""

    def __init__(self, number: int, attempt: int | None = None) -> None:
        self.number = number
        self.attempt = running_request().retries if attempt is None else attempt

    def __enter__(self) -> Self:
        self._started = time.time()
        ledger.write(ledger.Started(self.number, self.attempt, _WORKER, os.getpid(), self._started))
        return self

    def __exit__(self, *_: object) -> None:
        ledger.write(ledger.Finished(self.number, self._started, time.time()))

    def answer(self, value: Any) -> dict[str, Any]:
        """Names the run, so that a stored result shows which of a job's runs it came from."""
        return {"value": value, "run": self._started}
