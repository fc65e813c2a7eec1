"""Producers that send at the same time: several processes, each with its threads or coroutines."""

import asyncio
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import ModuleType

from bench.contenders import job

HEAD_START = 0.03  # seconds for an order to reach every sender
SENDERS = job.PRODUCER_PROCESSES * job.PRODUCERS


@dataclass(frozen=True)
class Order:
    numbers: range  # of the jobs, which are dealt to the senders
    start: float  # on the monotonic clock, which all processes share
    deadline: float
    rate: float | None  # jobs a second from all senders; without one they never pause


class Senders:
    """Forks its processes, which spares each its imports. Make it before the adapter connects."""

    def __init__(self, adapter: ModuleType, connect: Callable[[], asyncio.AbstractEventLoop | None]) -> None:
        self._adapter = adapter
        self._threads = ThreadPoolExecutor(job.PRODUCERS)
        self._pipes: list[Connection] = []
        for process in range(1, job.PRODUCER_PROCESSES):
            ours, theirs = multiprocessing.Pipe()
            arguments = (process, theirs, connect)
            multiprocessing.get_context("fork").Process(
                target=self._serve, args=arguments, daemon=True
            ).start()
            theirs.close()
            self._pipes.append(ours)
        self._are_connected = False

    def send(
        self, loop: asyncio.AbstractEventLoop | None, numbers: range, seconds: float, rate: float | None
    ) -> tuple[int, int]:
        """Returns how many jobs were sent, and how many of those were confirmed within `seconds`."""
        if not self._are_connected:
            self._tell("connect")
            self._are_connected = all(pipe.recv() for pipe in self._pipes)
        start = time.monotonic() + HEAD_START
        order = Order(numbers, start, start + seconds, rate)
        self._tell(order)
        ends = self._obey(0, loop, order) + [end for pipe in self._pipes for end in pipe.recv()]
        return len(ends), sum(end <= order.deadline for end in ends)

    def _tell(self, message: object) -> None:
        for pipe in self._pipes:
            pipe.send(message)

    def _serve(self, process: int, pipe: Connection, connect: Callable) -> None:
        pipe.recv()  # by now the first process has made the tables
        loop = connect()
        pipe.send(True)
        while True:
            pipe.send(self._obey(process, loop, pipe.recv()))

    def _obey(self, process: int, loop: asyncio.AbstractEventLoop | None, order: Order) -> list[float]:
        """Returns when each call of this process ended."""
        ends: list[float] = []

        def on_a_thread(sender: int) -> None:
            for pause, number, text in _calls(order, sender):
                if pause > 0:
                    time.sleep(pause)
                self._adapter.send(number, text)
                ends.append(time.monotonic())

        async def in_a_coroutine(sender: int) -> None:
            for pause, number, text in _calls(order, sender):
                if pause > 0 and job.PRODUCERS == 1:
                    time.sleep(pause)  # the loop's timers are no finer than 1 ms
                elif pause > 0:
                    await asyncio.sleep(pause)
                await self._adapter.send(number, text)
                ends.append(time.monotonic())

        async def in_coroutines() -> None:
            await asyncio.gather(*map(in_a_coroutine, senders))

        senders = range(process, SENDERS, job.PRODUCER_PROCESSES)
        if loop:
            loop.run_until_complete(in_coroutines())
        else:
            list(self._threads.map(on_a_thread, senders))
        return ends


def _calls(order: Order, sender: int) -> Iterator[tuple[float, int, str]]:
    """The pause before each of a sender's calls, and its arguments.

    At a rate, the gaps are random and are the same for every contender. The text is then the time at which
    the call is due, so a sender that falls behind cannot hide the wait.
    """
    due, gaps = order.start, random.Random(sender)
    for number in order.numbers[sender::SENDERS]:
        if (now := time.monotonic()) >= order.deadline:
            return
        if order.rate:
            due += gaps.expovariate(order.rate / SENDERS)
        yield due - now, number, repr(due) if order.rate else ""
