"""Every fault. Each does its harm, undoes it, and writes to the ledger whom it reached and when."""

import signal
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from multiprocessing.process import BaseProcess
from random import Random

import psutil
import psycopg
import redis

from chaos import checks, ledger
from chaos.app import LEASE, NEW_QUEUES, QUEUES
from chaos.fleet import Fleet, Seat, has_old_release, worker_command
from chaos.history import OLD_START
from chaos.kinds.simple import Bulky, Unheard
from chaos.plan import Batch
from chaos.producer import COUNTERS, PATIENCE, SPAWN, produce
from chervil.store import open_store
from chervil.store.records import Query, State
from tests.support.proxy import Proxy
from tests.support.stores import find_all
from tests.support.waiting import wait_until

PULLER = ["-m", "chaos.puller"]
BURST = worker_command("--burst --processes 1")
SLOW_BANDWIDTH = Bulky.ballast_bytes / (1.2 * LEASE)
SLOW_PATIENCE = 20 * LEASE


def kill_child(fleet: Fleet, chance: Random) -> None:
    with _a_seat(fleet, chance) as seat:
        child = chance.choice(wait_until(lambda: _children(seat), message="a child to kill"))
        with _noted("kill child", seat.number, child.pid), suppress(psutil.NoSuchProcess):
            child.kill()


def kill_durable_jobs(fleet: Fleet, chance: Random) -> None:
    """A kill at random would seldom hit these moments, so the jobs kill their own children, and note it."""
    for kind in ("KilledAfterStep", "KilledWhileParking", "KilledWhilePassingOn"):
        with _sending(fleet, kind, 1, fleet.producers_url):
            pass


def kill_worker(fleet: Fleet, chance: Random) -> None:
    with _a_seat(fleet, chance) as seat:
        with _noted("kill worker", seat.number):
            seat.worker.kill()
        seat.replace()


def stop_worker(fleet: Fleet, chance: Random) -> None:
    with _a_seat(fleet, chance) as seat:
        with _noted("stop worker", seat.number, excuses_reruns=False):
            seat.stop()
        seat.replace()


def freeze_worker(fleet: Fleet, chance: Random) -> None:
    """Half of the time only the supervisor, whose children then run on with nobody renewing their leases."""
    with _a_seat(fleet, chance) as seat, _noted(checks.FREEZE, seat.number):
        family = seat.worker.family() if chance.random() < 0.5 else []
        frozen = [psutil.Process(seat.worker.pid), *family]
        try:
            _each(frozen, psutil.Process.suspend)
            is_outage = fleet.server is None and _is_locked(fleet)
            with _noted("freeze with the write lock held") if is_outage else nullcontext():
                time.sleep(LEASE * chance.uniform(1.4, 2))
        finally:
            _each(frozen, psutil.Process.resume)


def restart_store(fleet: Fleet, chance: Random) -> None:
    with fleet.store_lock, _noted(checks.RESTART):
        fleet.server.kill()
        time.sleep(LEASE * chance.uniform(0, 0.7))
        fleet.server.start()


def reset_connections(fleet: Fleet, chance: Random) -> None:
    with _noted(checks.RESET, excuses_reruns=False):
        for _ in range(5):
            for proxy in fleet.proxies:
                proxy.reset()
            time.sleep(chance.uniform(0, 0.2))


def black_hole(fleet: Fleet, chance: Random) -> None:
    """Silences the open connections of one worker, and those of the producers."""
    with _a_seat(fleet, chance) as seat:
        with _noted("black hole for producers", excuses_reruns=False):
            fleet.proxies[-1].black_hole()
        with _noted(checks.BLACK_HOLE, seat.number):
            fleet.proxies[fleet.seats.index(seat)].black_hole()
            time.sleep(LEASE)  # it is over only when the worker has noticed


def hold_write_lock(fleet: Fleet, chance: Random) -> None:
    with fleet.store_lock, closing(sqlite3.connect(fleet.file, timeout=60)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        with _noted("hold write lock"):
            time.sleep(LEASE * chance.uniform(0.2, 1.2))


def lose_reply(fleet: Fleet, chance: Random) -> None:
    """Of an enqueue of `ignore_result` jobs. The resend is held off, so that the jobs have gone by then."""
    with Proxy(fleet.server.port, delay=0.05) as proxy, _noted("lose reply", excuses_reruns=False):
        proxy.swallow_next_reply(Unheard.task.name.encode())
        with _sending(fleet, "Unheard", 100, proxy.url_for(fleet.url)) as sender:
            wait_until(lambda: proxy.swallowed or not sender.is_alive(), PATIENCE, "a reply to swallow")
            proxy.refuse()
            proxy.reset()  # the delay has kept a quick resend from reaching the store
            time.sleep(chance.uniform(1, 2))
            proxy.delay = 0
            proxy.repoint(fleet.server.port)


def fill_connections(fleet: Fleet, chance: Random) -> None:
    """Takes every connection that the server has left, and each that comes free."""
    with fleet.store_lock, _noted(checks.FULL_TABLE, excuses_reruns=False), ExitStack() as taken:
        while _take_a_connection(fleet, taken):
            pass
        until = time.monotonic() + LEASE * chance.uniform(1.4, 2)
        while time.monotonic() < until:
            if not _take_a_connection(fleet, taken):
                time.sleep(0.1)


def slow_link(fleet: Fleet, chance: Random) -> None:
    """Every worker's link stays slow until a bulky job has gone through one of them."""
    with fleet.link_lock, _sending(fleet, "Bulky", 1, fleet.url) as sender:
        with _noted(checks.SLOW_LINK, excuses_reruns=False):
            for proxy in fleet.proxies[:-1]:
                proxy.bandwidth = SLOW_BANDWIDTH
            sender.join(SLOW_PATIENCE)
            for proxy in fleet.proxies:
                proxy.bandwidth = None
        if sender.is_alive():
            ledger.write(ledger.Incident(checks.ENDS, "A bulky job did not get through the slow link."))


def step_clock(fleet: Fleet, chance: Random) -> None:
    """On SQLite the store's clock goes back. Elsewhere a worker's and the producers' go opposite ways."""
    with fleet.clock_lock, _noted("step clock", excuses_reruns=False):
        seat = chance.choice(fleet.seats)
        for steps in chance.sample((-1, 1), 2) if fleet.server else (-1,):
            of_worker = seat.clock.stepped(-steps) if fleet.server else nullcontext()
            with fleet.producers_clock.stepped(steps), of_worker:
                time.sleep(LEASE * chance.uniform(0.7, 1.4))


def old_worker(fleet: Fleet, chance: Random) -> None:
    """It is spared what its release gets wrong: a full table, a slow link, others' clocks in `expires`."""
    spared = ("expiring", *NEW_QUEUES)
    command = worker_command("--processes 1", [queue for queue in QUEUES if queue not in spared])
    with fleet.guest.lock, fleet.link_lock, fleet.store_lock:
        began = time.time()
        guest = _invite(fleet, command, PYTHONPATH=str(fleet.old_source))
        guest.wait_until_ready()
        ledger.write(ledger.Fault(OLD_START, began, time.time(), guest.number, excuses_reruns=False))
        time.sleep(LEASE * chance.uniform(0.7, 1.4))
        guest.stop()


def passing_consumers(fleet: Fleet, chance: Random) -> None:
    """A puller and a burst worker come and go beside the workers. The latter serves one quiet queue."""
    with fleet.guest.lock, _noted("passing consumers", excuses_reruns=False):
        _invite(fleet, PULLER).wait_for_exit()
        guest = _invite(fleet, worker_command("--burst --processes 1", ["errands"]))
        guest.wait_until_ready()
        guest.wait_for_exit()


def only_bursts(fleet: Fleet, chance: Random) -> None:
    with _no_workers(fleet, chance, "only bursts"):
        _invite(fleet, BURST).wait_for_exit()


def only_pulls(fleet: Fleet, chance: Random) -> None:
    with _no_workers(fleet, chance, "only pulls"):
        _invite(fleet, PULLER).wait_for_exit()
        time.sleep(LEASE)
        _invite(fleet, PULLER).wait_for_exit()


_OF_WORKERS = kill_child, kill_durable_jobs, kill_worker, stop_worker, freeze_worker, step_clock
_OF_GUESTS = old_worker, passing_consumers, only_bursts, only_pulls
_OF_SERVERS = restart_store, reset_connections, black_hole, lose_reply, fill_connections, slow_link
ALONE = only_bursts.__name__, only_pulls.__name__  # no other fault is at work beside these
FAULTS = {fault.__name__: fault for fault in (*_OF_WORKERS, *_OF_GUESTS, *_OF_SERVERS, hold_write_lock)}


def faults_for(fleet: Fleet) -> dict[str, Callable[[Fleet, Random], None]]:
    unfit = [hold_write_lock] if fleet.server else [*_OF_SERVERS]
    if not has_old_release():
        unfit.append(old_worker)
    if fleet.is_celery:  # these use Chervil's own API, or the store's clock
        unfit += [*_OF_GUESTS, kill_durable_jobs, step_clock, lose_reply, slow_link]
    return {name: fault for name, fault in FAULTS.items() if fault not in unfit}


@contextmanager
def _no_workers(fleet: Fleet, chance: Random, name: str) -> Iterator[None]:
    """Stops all workers but one, kills that, and lets its leases run out. The body must free its jobs."""
    for seat in fleet.seats:
        seat.revive()
    victim, *others = chance.sample(fleet.seats, len(fleet.seats))
    for seat in others:
        seat.worker.signal(signal.SIGTERM)
    for seat in others:
        seat.wait_for_exit("on SIGTERM")
    fleet.is_paused.value = True  # or a burst would never end
    time.sleep(LEASE / 5)  # to start the long jobs that are waiting, which would keep a burst worker alive
    with _noted("kill worker", victim.number):
        victim.worker.kill()
    with _noted(name, excuses_reruns=False):
        time.sleep(LEASE)
        stranded = _claims(fleet)
        yield
        for job_id, _ in stranded & _claims(fleet):
            ledger.write(ledger.Incident(checks.COMES_BACK, f"Job {job_id} is still active after {name}."))
    for seat in fleet.seats:
        seat.start()
    for seat in fleet.seats:
        seat.wait_until_ready()


@contextmanager
def _sending(fleet: Fleet, kind: str, size: int, url: str) -> Iterator[BaseProcess]:
    """A producer of one batch. It exits once the jobs have ended."""
    first = next(fleet.extra_numbers)
    batches = [Batch(kind, range(first, first + size), 0)]
    arguments = batches, url, fleet.producers_clock.path, None, [0 for _ in COUNTERS]
    sender = SPAWN.Process(target=produce, args=arguments, daemon=True)
    sender.start()
    yield sender
    sender.join()


def _claims(fleet: Fleet) -> set[tuple[str, float | None]]:
    with closing(open_store(fleet.url)) as store:
        return {(record.id, record.started_at) for record in find_all(store, Query(state=State.ACTIVE))}


def _invite(fleet: Fleet, command: list[str], **environment: str) -> Seat:
    fleet.guest.command, fleet.guest.environment = command, environment
    fleet.guest.start()
    return fleet.guest


def _take_a_connection(fleet: Fleet, taken: ExitStack) -> bool:
    try:
        if fleet.url.startswith("redis"):
            taken.enter_context(redis.Redis.from_url(fleet.url, single_connection_client=True)).ping()
        else:
            taken.enter_context(closing(psycopg.connect(fleet.url)))
    except (redis.ConnectionError, psycopg.OperationalError):
        return False
    return True


@contextmanager
def _a_seat(fleet: Fleet, chance: Random) -> Iterator[Seat]:
    seat = chance.choice(fleet.seats)
    with seat.lock:
        seat.revive()
        yield seat


@contextmanager
def _noted(
    name: str, worker: int | None = None, pid: int | None = None, excuses_reruns: bool = True
) -> Iterator[None]:
    began = time.time()
    yield
    ledger.write(ledger.Fault(name, began, time.time(), worker, pid, excuses_reruns))


def _is_locked(fleet: Fleet) -> bool:
    with closing(sqlite3.connect(fleet.file, timeout=0.2)) as outsider:
        try:
            outsider.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def _children(seat: Seat) -> list[psutil.Process]:
    """Those that run jobs: the children of the supervisor's nursery."""
    return [child for nursery in psutil.Process(seat.worker.pid).children() for child in nursery.children()]


def _each(processes: list[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)
