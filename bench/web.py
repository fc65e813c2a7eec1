"""How fast the dashboard's pages are on a huge store, and what HTTP costs a producer."""

import time
from collections.abc import Iterator

import redis

from bench.races import MILLISECONDS, RATE, Entry, Reading
from bench.site import Site
from bench.trial import TrialFailed
from chervil import Chervil
from chervil.store import records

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
        site, server = trial.start_dashboard(), None
        if trial.url.startswith("redis"):
            server = trial.enter_context(redis.Redis.from_url(trial.url))
            server.config_set("slowlog-log-slower-than", 0, "slowlog-max-len", 1_000_000)
            server.slowlog_reset()
        for page, address in addresses.items():
            yield Reading(max(_load(site, address) for _ in range(LOADS)), MILLISECONDS, page)
        if server:
            longest = max(call[2] for call in server.execute_command("SLOWLOG", "GET", -1))
            yield Reading(longest / 1_000, MILLISECONDS, "longest call in Redis")


def bulk_add(entry: Entry) -> Iterator[Reading]:
    """One producer sends a batch at a time, and encodes each within the timing."""
    with entry.trial() as trial, Chervil(store=trial.url) as app:
        site, direct, batch = trial.start_dashboard(), app.queue("direct"), entry.workload.batch

        def add_over_http(numbers: range) -> None:
            site.call(
                "/api/queues/http/jobs/bulk", {"jobs": [{"name": "noop", "data": each} for each in numbers]}
            )

        ways = {
            "direct": lambda numbers: direct.add_bulk([("noop", each) for each in numbers]),
            "http": add_over_http,
        }
        spent, sent = dict.fromkeys(ways, 0.0), 0
        while sum(spent.values()) < 2 * entry.seconds:  # in turn, so that both meet a store of one size
            for way, add in ways.items():
                start = time.perf_counter()
                add(range(batch))
                spent[way] += time.perf_counter() - start
            sent += batch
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
                        verdict, result = (
                            records.OutcomeKind.FAIL,
                            statuses.seal_error("", OSError("no route")),
                        )
                    else:
                        verdict, result = records.OutcomeKind.COMPLETE, statuses.seal_value("", 1)
                    store.settle([records.Outcome(job.id, job.token, verdict, result) for job in claimed])
    return app.queue(QUEUES[0]).add_flow("report", children=[{"name": "part"}] * FLOW_STEPS).id


def _load(site: Site, address: str) -> float:
    start = time.perf_counter()
    site.fetch(f"/{address}")
    return (time.perf_counter() - start) * 1_000
