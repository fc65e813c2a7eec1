"""One tenant queues 500 reports before two others queue 5 each, and the small ones are not kept waiting."""

import time

from chervil import Chervil, Worker
from chervil.queues import HeldJob

app = Chervil("tenants", store="sqlite:///:memory:")
reports = app.queue("reports")
started: list[str | None] = []


def build(job: HeldJob) -> None:
    started.append(job.group_key)
    time.sleep(0.001)


def main() -> None:
    reports.set_group_limits(concurrency=2)  # no tenant takes more than half of the four slots
    jobs = []
    for tenant, count in {"bigcorp": 500, "bakery": 5, "florist": 5}.items():
        jobs += reports.add_bulk([("report", number) for number in range(count)], group_key=tenant)
    with Worker(reports, build, concurrency=4):
        for job in jobs:
            job.finished(timeout=60)
    for tenant in ("bakery", "florist", "bigcorp"):
        last = max(place for place, key in enumerate(started, 1) if key == tenant)
        print(f"{tenant}'s last report was number {last} of {len(started)} to start")


if __name__ == "__main__":
    with app:
        main()
