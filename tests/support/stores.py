"""Short ways to drive a store directly, with no app or worker."""

from chervil.store.common import batches
from chervil.store.records import Edge, Links, NewJob, Outcome, OutcomeKind
from tests.support.waiting import wait_until

LONG = 3_600.0  # never runs out during a test
SHORT = 0.05
TICK_LEASE = 0.2


def job(job_id, *, queue="q", name="task", payload=b"payload", parents=(), **fields):
    """A `NewJob` that takes the fields of `Links` too. A parent is an `Edge`, or an id for success."""
    links = {field: fields.pop(field) for field in Links.__struct_fields__ if field in fields}
    if parents:
        links["parents"] = tuple(Edge(parent) if isinstance(parent, str) else parent for parent in parents)
    return NewJob(job_id, queue, name, payload, links=Links(**links) if links else None, **fields)


def numbered(prefix, count, **fields):
    return [job(f"{prefix}{number}", **fields) for number in range(count)]


def ids(jobs):
    return [each.id for each in jobs]


def add(store, *jobs):
    """Adds any number of jobs, none of which may be turned away."""
    for batch in batches(jobs, lambda each: len(each.payload)):
        assert store.add(batch) == {}


def claim(store, limit=1_000, queues=("q",), lease=LONG):
    """Claims as a worker does: again at once, if the store stopped at a bound of its own."""
    jobs = []
    while len(jobs) < limit:
        claimed = store.claim(queues, limit - len(jobs), lease)
        jobs += claimed.jobs
        if claimed.retry_in != 0:
            break
    return jobs


def start(store, new_job, lease=LONG):
    """Adds a job to an empty queue, and claims it."""
    add(store, new_job)
    [claimed] = claim(store, 1, [new_job.queue], lease)
    assert claimed.id == new_job.id
    return claimed


def settle(store, jobs, verdict=OutcomeKind.COMPLETE, result=b"result", **fields):
    """Gives one verdict to claimed jobs, none of which may be stale."""
    for batch in batches(jobs, lambda _: len(result or b"")):
        outcomes = [Outcome(each.id, each.token, verdict, result, **fields) for each in batch]
        assert store.settle(outcomes) == []


def run(store, new_job, verdict=OutcomeKind.COMPLETE, **fields):
    """Takes a job through an empty queue to a verdict."""
    settle(store, [start(store, new_job)], verdict, **fields)


def drain(store, limit=1_000, queues=("q",)):
    """Completes jobs until none can be claimed, and returns their ids in order."""
    done = []
    while jobs := claim(store, limit, queues):
        settle(store, jobs)
        done += ids(jobs)
    return done


def record(store, job_id):
    [found] = store.get([job_id])
    return found


def states(store, *job_ids):
    return [found and found.state for found in store.get(job_ids)]


def find_all(store, query, limit=1_000):
    page = store.find(query, limit)
    jobs = list(page.jobs)
    while page.cursor is not None:
        page = store.find(query, limit, page.cursor)
        assert len(page.jobs) <= limit
        jobs += page.jobs
    return jobs


def keep_up(store):
    """Does all the upkeep that there is."""
    while store.tick(TICK_LEASE):
        pass


def tick_until(store, condition, message=None):
    return wait_until(lambda: keep_up(store) or condition(), message=message)


def wait_past(store, seconds):
    """Lets that much time pass on the store's clock."""
    moment = store.now() + seconds
    wait_until(lambda: store.now() > moment + 0.002)


def assert_not_before(store, moment):
    """Stores keep time to a millisecond or better."""
    assert store.now() >= moment - 0.002
