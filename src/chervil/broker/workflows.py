"""Turns the start of a workflow into messages, each of which carries the steps that follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chervil.broker import shapes
from chervil.broker.backends.base import Chords, CountingBackend, Tree
from chervil.broker.composing import parcel_of, plan_message
from chervil.broker.hub import Broker
from chervil.broker.transports.protocol import Parcel
from chervil.client import publishing
from chervil.client.plan import new_id
from chervil.codec import Codec
from chervil.exceptions import InvalidOption
from chervil.protocol.tasks import Signature
from chervil.store.records import NewJob

CHORD_UNLOCK = "celery.chord_unlock"
_UNUSED_CODEC = Codec()  # a plan for records needs one; a message has the broker's format

# Adds what a call's task and route have to say to its options.
Complete = Callable[[str, Sequence[Any], Mapping[str, Any], Mapping[str, Any]], Mapping[str, Any]]


class Dispatch:
    """Collects messages. Nothing is written until `ready`, so a bad step in the middle starts nothing."""

    def __init__(self, broker: Broker, complete: Complete, is_foreign: bool, **lineage: Any) -> None:
        self.first_ids: list[str] = []
        self._broker = broker
        self._complete = complete
        self._is_foreign = is_foreign
        self._lineage = {option: value for option, value in lineage.items() if value is not None}
        self._jobs: list[NewJob] = []
        self._chords: list[tuple[str, int, Tree]] = []

    def add(self, sig: Signature, args: Sequence[Any] = ()) -> None:
        """Takes a signature in normal form, and uses it up."""
        shapes.give(sig, args)
        self._start(sig, [])

    def ready(self) -> list[Parcel]:
        backend = self._broker.backend
        for chord in self._chords:
            assert isinstance(backend, CountingBackend)
            backend.open_chord(*chord)
        publishing.confirm(self._jobs, {})
        return [parcel_of(job) for job in self._jobs]

    def _start(self, sig: Signature, later: list[Signature]) -> None:
        kind, parts = sig["subtask_type"], shapes.parts_of(sig)
        if kind is None:
            self._send(sig, {"chain": later[::-1]} if later else {})
        elif kind == "chain":
            self._start(parts[0], parts[1:])
        elif kind == "chord":
            self._start_chord(parts[0], shapes.in_order([parts[1], *later]))
        else:
            for index, member in enumerate(parts):
                for tail in shapes.tails(member):
                    if "chord" not in tail["options"]:  # or it is counted in an outer chord's group
                        tail["options"] |= {"group_id": sig["options"]["task_id"], "group_index": index}
                self._start(member, [])

    def _start_chord(self, header: Signature, body: Signature) -> None:
        backend = self._broker.backend_for("A chord, or a step after a group,")
        if backend.chords is Chords.REFUSED:
            raise InvalidOption(
                f"A chord cannot use the backend {backend.location}. Use Redis or SQL, or store=."
            )
        group_id, tree, members = (
            header["options"]["task_id"],
            shapes.tree_of(header),
            list(shapes.tails(header)),
        )
        head = next(shapes.heads(body))
        carried = _as_body(body) | {"chord_size": len(members)}
        for index, member in enumerate(members):
            member["options"] |= {"chord": carried, "group_id": group_id, "group_index": index}
        for member in shapes.parts_of(header):
            self._start(member, [])
        if backend.chords is Chords.COUNTED:
            self._chords.append((group_id, len(members), tree))
        else:
            queue = self._options(head).get("queue")
            unlock = shapes.call(CHORD_UNLOCK, (group_id, carried), {"result": tree[1]}, task_id=new_id())
            self._send(unlock, {"queue": queue, "countdown": self._broker.conf.result_chord_retry_interval})

    def _send(self, task: Signature, more: dict[str, Any]) -> None:
        task["options"] |= more
        task_id = task["options"]["task_id"]
        self._lineage.setdefault("root_id", task_id)
        plan = plan_message(self._broker, task["task"], self._options(task), self._is_foreign)
        self._jobs.append(plan.job(_UNUSED_CODEC, task_id, task["args"], task["kwargs"]))
        self.first_ids.append(task_id)

    def _options(self, task: Signature) -> Mapping[str, Any]:
        return self._complete(task["task"], task["args"], task["kwargs"], self._lineage | task["options"])


def _as_body(body: Signature) -> Signature:
    """In the one form whose later steps a Celery worker will fail along with the chord."""
    first, *later = shapes.steps_of(body)
    if first["subtask_type"] is None:
        return first | {"options": first["options"] | ({"chain": later[::-1]} if later else {})}
    return body | {"options": {"task_id": shapes.tree_of(body)[0][0]}}
