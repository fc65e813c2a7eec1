"""A child reads the parents of several steps in one call, and each step still gets its own input."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chervil.exceptions import StoreUnavailable
from chervil.store.records import Delete, Edge, OutcomeKind, When
from chervil.worker.record_adapter import ParentReader
from tests.support.stores import add, claim, job, settle
from tests.support.waiting import wait_until


class Steps:
    """Claimed steps, each the only child of an ended parent, and how many records each read brought."""

    def __init__(self, client, monkeypatch):
        self.store, self.reads, self.waiting = client.store, [], []
        for name in ("get", "get_small"):
            monkeypatch.setattr(self.store, name, self._counted(getattr(self.store, name)))
        self._reader = ParentReader(client, lambda count: self.waiting[:count])

    def _counted(self, read):
        def counted(*arguments):
            records = read(*arguments)
            self.reads.append(len(records))
            return records

        return counted

    def add(self, results, verdict=OutcomeKind.COMPLETE):
        for number, result in enumerate(results):
            add(self.store, job(f"parent {number}", workflow="w"))
            settle(self.store, claim(self.store), verdict, result)
        edges = [Edge(f"parent {number}", When.ALWAYS) for number in range(len(results))]
        add(self.store, *(job(f"after {edge.parent}", workflow="w", parents=[edge]) for edge in edges))
        self.waiting = claim(self.store)

    def next_parent(self):
        step = self.waiting.pop(0)
        return self._reader.records(step, [step.links.parents[0].parent])[0]


@pytest.fixture
def steps(tasks, monkeypatch):
    return Steps(tasks.app.client, monkeypatch)


def test_small_results_are_read_together(steps):
    results = [b"%d" % number for number in range(70)]
    steps.add(results)
    assert [steps.next_parent().result for _ in results] == results
    assert steps.reads == [64, 6]


def test_a_large_result_is_read_only_by_the_step_that_takes_it(steps):
    results = [b"small", b"small", bytes(100_000), bytes(100_000)]
    steps.add(results)
    assert [steps.next_parent().result for _ in results] == results
    assert steps.reads == [2, 1, 1]


def test_a_lone_step_makes_one_call(steps):
    steps.add([bytes(100_000)])
    assert (steps.next_parent().id, steps.reads) == ("parent 0", [1])


def test_a_later_claim_of_a_step_reads_its_parent_anew(steps):
    steps.add([b"old"] * 2)
    assert (steps.next_parent().id, steps.reads) == ("parent 0", [2])
    settle(steps.store, steps.waiting, OutcomeKind.RETRY)
    steps.store.change(["parent 1"], Delete())
    steps.waiting = claim(steps.store)
    assert steps.next_parent() is None


def test_a_dead_parent_is_not_read_ahead_since_it_may_be_retried(steps):
    steps.add([b"error"] * 3, OutcomeKind.FAIL)
    assert [steps.next_parent().id for _ in range(3)] == ["parent 0", "parent 1", "parent 2"]
    assert steps.reads == [0, 1, 1, 1]


@pytest.mark.parametrize("fails", [False, True])
def test_threads_share_a_read_but_not_its_error(steps, monkeypatch, fails):
    steps.add([b"0", b"1"])
    has_begun, may_end, get_small = threading.Event(), threading.Event(), steps.store.get_small

    def slow(*arguments):
        has_begun.set()
        assert may_end.wait(30)
        if fails:
            raise StoreUnavailable("away")
        return get_small(*arguments)

    monkeypatch.setattr(steps.store, "get_small", slow)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(steps.next_parent)
        assert has_begun.wait(30)
        second = threads.submit(steps.next_parent)
        wait_until(lambda: not steps.waiting)
        may_end.set()
        assert second.result(30).result == b"1"
        assert isinstance(first.exception(30), StoreUnavailable) == fails
    assert steps.reads == ([1] if fails else [2])


@pytest.mark.parametrize("options", [("-c", 1), ("-P", "threads", "-c", 8)], ids=["prefork", "threads"])
def test_each_of_many_short_chains_gets_its_own_values(project, tasks, options):
    chains = [
        (tasks.add.s(number, 1) | tasks.mul.s(2) | tasks.add.s(number)).delay() for number in range(200)
    ]
    project.worker(*options)
    assert [chain.get(timeout=60) for chain in chains] == [3 * number + 2 for number in range(200)]
