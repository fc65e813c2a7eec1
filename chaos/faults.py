"""Every fault. Each does its harm, undoes it, and writes to the ledger whom it reached and when."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from random import Random

import psutil

from chaos import ledger
from chaos.app import LEASE
from chaos.checks import FREEZE
from chaos.fleet import Fleet, Seat
from tests.support.waiting import wait_until


def kill_child(fleet: Fleet, chance: Random) -> None:
    with _a_seat(fleet, chance) as seat:
        child = chance.choice(wait_until(lambda: _children(seat), message="a child to kill"))
        with _noted("kill child", seat.number, child.pid), suppress(psutil.NoSuchProcess):
            child.kill()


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
    with _a_seat(fleet, chance) as seat, _noted(FREEZE, seat.number):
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
    with fleet.store_lock, _noted("restart store"):
        fleet.server.kill()
        time.sleep(LEASE * chance.uniform(0, 0.7))
        fleet.server.start()


def reset_connections(fleet: Fleet, chance: Random) -> None:
    with _noted("reset connections", excuses_reruns=False):
        for _ in range(5):
            for proxy in fleet.proxies:
                proxy.reset()
            time.sleep(chance.uniform(0, 0.2))


def black_hole(fleet: Fleet, chance: Random) -> None:
    """Silences the open connections of one worker, and those of the producers."""
    with _a_seat(fleet, chance) as seat:
        with _noted("black hole for producers", excuses_reruns=False):
            fleet.proxies[-1].black_hole()
        with _noted("black hole", seat.number):
            fleet.proxies[fleet.seats.index(seat)].black_hole()
            time.sleep(LEASE)  # it is over only when the worker has noticed


def hold_write_lock(fleet: Fleet, chance: Random) -> None:
    with fleet.store_lock, closing(sqlite3.connect(fleet.file, timeout=60)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        with _noted("hold write lock"):
            time.sleep(LEASE * chance.uniform(0.2, 1.2))


def faults_for(fleet: Fleet) -> dict[str, Callable[[Fleet, Random], None]]:
    of_the_store = [restart_store, reset_connections, black_hole] if fleet.server else [hold_write_lock]
    faults = [kill_child, kill_worker, stop_worker, freeze_worker, *of_the_store]
    return {fault.__name__: fault for fault in faults}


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
