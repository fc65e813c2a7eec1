"""What can be done to a stored job from outside, with `Store.change`."""

from __future__ import annotations

from msgspec import Struct

from chervil.store.records import Edge, State


class Cancel(Struct, frozen=True, tag=True):
    """Ends a job that is not active. An active one is marked instead: `renew` tells its holder, and
    it ends as cancelled if it comes back to the store without having ended.
    """

    result: bytes | None = None
    terminate: bool = False


class Delete(Struct, frozen=True, tag=True):
    """Removes a job with its log, if it is in one of `states` (any, if empty). A live job is first
    ended as cancelled, so that its dependants and keys are released; its lease, if any, is lost.
    """

    states: tuple[State, ...] = ()
    spares_parents: bool = False  # leaves a job, outside any workflow, that a live job has among its parents


class Revive(Struct, frozen=True, tag=True):
    """Admits a failed or cancelled job again, with its log, at once, and with no retries or losses.

    It waits for its parents anew; one whose record is gone counts as met. It takes its unique key
    back. While another job holds that, the change does not fit, and the job stays as it is.
    """


class Reschedule(Struct, frozen=True, tag=True):
    """Makes a waiting or delayed job due `delay` seconds from now."""

    delay: float


class Amend(Struct, frozen=True, tag=True):
    """Alters a job that has not ended. Only the payload of an active job can change."""

    priority: int | None = None
    payload: bytes | None = None


class AddParent(Struct, frozen=True, tag=True):
    """Makes a job that still waits for parents wait for one more. A repeat changes nothing."""

    edge: Edge


Change = Cancel | Delete | Revive | Reschedule | Amend | AddParent
