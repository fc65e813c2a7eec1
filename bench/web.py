"""How fast the dashboard's pages are on a huge store, and what HTTP costs a producer."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator

import httpx
import msgspec
import redis

from bench.races import MILLISECONDS, RATE, Entry, Reading
from bench.trial import BULK_JOBS, TrialFailed
from chervil import Chervil
from chervil.store.records import Outcome, Verdict

# A million jobs: each of the queues holds this many thousands.
QUEUES = ("default", "emails", "images", "exports")
THOUSANDS = {"completed": 50, "failed": 25, "waiting": 125, "delayed": 50}
FLOW_STEPS = 999
LOADS = 5
A_DAY = 86_400


def pages(entry: Entry) -> Iterator[Reading]:
    """The slowest of several loads of each page, the first one included."""
    with entry.trial() as trial, Chervil(store=trial.url) as app:
        job_id = _fill(app)
        addresses = {
            "overview": "",
            "queues": "queues",
            "jobs": "jobs?state=waiting",
            "search with no match": "jobs?text=nowhere",
            "job": f"job?id={job_id}",
            "workflow": f"workflow?id={job_id}",
            "dead letters": "dead",
            "workers": "workers",
            "schedules": "schedules",
            "/metrics, whose counts are exact": "metrics",
        }
        with _dashboard(trial.url) as client, contextlib.ExitStack() as stack:
            server = None
            if trial.url.startswith("redis"):
                server = stack.enter_context(redis.Redis.from_url(trial.url))
                server.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 1_000_000)
                server.slowlog_reset()
            for page, address in addresses.items():
                yield Reading(max(_load(client, address) for _ in range(LOADS)), MILLISECONDS, page)
            if server:
                longest = max(call[2] for call in server.execute_command("SLOWLOG", "GET", -1))
                yield Reading(longest / 1_000, MILLISECONDS, "longest call in Redis")


def bulk_add(entry: Entry) -> Iterator[Reading]:
    """One producer sends a batch at a time, and encodes each within the timing."""
    with entry.trial() as trial, Chervil(store=trial.url) as app, _dashboard(trial.url) as client:
        direct = app.queue("direct")

        def add_over_http(numbers: range) -> None:
            body = msgspec.json.encode({"jobs": [{"name": "noop", "data": each} for each in numbers]})
            msgspec.json.decode(client.post("api/queues/http/jobs/bulk", content=body).content)

        ways = {
            "direct": lambda numbers: direct.add_bulk([("noop", each) for each in numbers]),
            "http": add_over_http,
        }
        spent, sent = dict.fromkeys(ways, 0.0), 0
        while sum(spent.values()) < 2 * entry.seconds:  # in turn, so that both meet a store of one size
            for way, add in ways.items():
                start = time.perf_counter()
                add(range(BULK_JOBS))
                spent[way] += time.perf_counter() - start
            sent += BULK_JOBS
        if (stored := [app.queue(way).count() for way in ways]) != [sent, sent]:
            raise TrialFailed(f"{sent:,} jobs were sent each way, but the store holds {stored}")
    yield Reading(sent / spent["http"], RATE, "over HTTP")
    yield Reading(sent / spent["direct"], RATE, "direct")


def _fill(app: Chervil) -> str:
    """Returns the id of a flow."""
    store, statuses = app.client.store, app.client.statuses
    for name in QUEUES:
        for state, thousands in THOUSANDS.items():
            for _ in range(thousands):
                jobs = [("send", {"order": number, "to": "ada@example.com"}) for number in range(1_000)]
                app.queue(name).add_bulk(jobs, delay=A_DAY if state == "delayed" else None)
                if state in ("completed", "failed"):
                    claimed = store.claim([name], len(jobs), A_DAY).jobs
                    if state == "failed":
                        verdict, result = Verdict.FAIL, statuses.seal_error("", OSError("no route"))
                    else:
                        verdict, result = Verdict.COMPLETE, statuses.seal_value("", 1)
                    store.settle([Outcome(job.id, job.token, verdict, result) for job in claimed])
    return app.queue(QUEUES[0]).add_flow("report", children=[{"name": "part"}] * FLOW_STEPS).id


def _load(client: httpx.Client, address: str) -> float:
    start = time.perf_counter()
    if (status := client.get(address).status_code) != 200:
        raise TrialFailed(f"/{address} answered {status}")
    return (time.perf_counter() - start) * 1_000


@contextlib.contextmanager
def _dashboard(url: str) -> Iterator[httpx.Client]:
    token = secrets.token_hex()
    command = [sys.executable, "-m", "chervil", "dashboard", "--create", "--store", url, "--port", "0"]
    environment = {"PATH": os.environ["PATH"], "CHERVIL_TOKEN": token}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            if not (
                address := re.search(r"http://\S+", process.stdout.readline() + process.stdout.readline())
            ):
                raise TrialFailed("the dashboard did not start")
            headers = {"authorization": f"Bearer {token}"}
            with httpx.Client(base_url=address[0], headers=headers, trust_env=False, timeout=60) as client:
                client.get("api/workers")  # waits until it serves
                yield client
        finally:
            process.kill()
