"""The results of one bulk call, and the wait for many jobs at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

from chervil.client.waiter import Records
from chervil.common import units
from chervil.result.single import AsyncResult, R, watch_for
from chervil.result.waiting import flavour_for_reading, refuse_wait_in_task


class Results(Sequence[AsyncResult[R]]):
    """The results of `delay_many`, in order. Handles are made when asked for, since there may be millions."""

    def __init__(self, ids: Sequence[str], result_at: Callable[[int], AsyncResult[R]]) -> None:
        self.ids = ids
        self._result_at = result_at

    def get(self, timeout: units.Duration | None = None, propagate: bool = True) -> list[R]:
        """Waits for all the jobs, for `timeout` in all, and returns their values."""
        results = list(self)
        if live := [result for result in results if result._needs_wait()]:
            refuse_wait_in_task()
            _accept_all(live, live[0].app.client.wait(watch_for(live, timeout, propagate)), propagate)
        return [result._value(propagate) for result in results]

    async def aget(self, timeout: units.Duration | None = None, propagate: bool = True) -> list[R]:
        results = list(self)
        if live := [result for result in results if result._needs_wait()]:
            records = await live[0].app.client.await_(watch_for(live, timeout, propagate))
            await flavour_for_reading(records).run(_accept_all, live, records, propagate)
        return [result._value(propagate) for result in results]

    def __iter__(self) -> Iterator[AsyncResult[R]]:
        return map(self._result_at, range(len(self.ids)))

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> AsyncResult[R]: ...

    @overload
    def __getitem__(self, index: slice) -> list[AsyncResult[R]]: ...

    def __getitem__(self, index: int | slice) -> AsyncResult[R] | list[AsyncResult[R]]:
        found = range(len(self))[index]
        return self._result_at(found) if isinstance(found, int) else [self._result_at(each) for each in found]


def _accept_all(results: Sequence[AsyncResult[Any]], records: Records, propagate: bool) -> None:
    for result in results:
        if result.id in records:
            result._accept(records)
            result._value(propagate)
