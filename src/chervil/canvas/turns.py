"""A replaced job holds its `group_key` until its replacement ends. This keeps that from being a deadlock.

Steps that have a key which is held on their behalf queue for a stand-in instead, whose line the store
holds to the key's limits (see `turn_key`). A step with any other key
is tagged with the keys that are held for it, so that whoever wants one of those can see what it waits for.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from uuid import NAMESPACE_OID, uuid5

from msgspec.structs import replace

from chervil.client.client import Client
from chervil.exceptions import KeyDeadlock
from chervil.store.records import (
    ClaimedJob,
    JobRecord,
    NewJob,
    Query,
    Scope,
    State,
    is_turn_key,
    owner_key,
    turn_key,
)

Turns = dict[str, dict[str, str]]  # see `JobOptions.turns`
_Line = tuple[str, str]  # a queue and a key

_RIVAL_SECONDS = 2.0  # how long the other job of a circle gets to withdraw its steps
_UNADMITTED = (State.BLOCKED, State.DELAYED)


def with_own_turn(job: ClaimedJob, turns: Turns, turn_id: str) -> Turns:
    """The job's key may be a stand-in itself. Earlier ones are then dropped, since recursion has no bound."""
    if not (held := job.links and job.links.group_key):
        return turns
    stand_in, before = turn_key(turn_id, owner_key(held)), turns.get(job.queue, {})
    moved = {key: stand_in for key, old in before.items() if old == held and not is_turn_key(key)}
    others = {key: old for key, old in before.items() if old != held}
    return turns | {job.queue: others | moved | {held: stand_in}}


def in_its_turn(step: NewJob, turns: Turns) -> NewJob:
    if not (turns and step.links and step.links.group_key):
        return step
    key = turns.get(step.queue, {}).get(step.links.group_key, step.links.group_key)
    tags = [_tag((queue, held)) for queue, held in _held(turns) if turns[queue][held] != key]
    return replace(step, links=replace(step.links, group_key=key, tags=(*step.links.tags, *tags)))


def refuse_deadlock(client: Client, steps: Sequence[NewJob], turns: Turns, are_stored: bool = False) -> None:
    """Raises if a key that the steps want is held for a step that waits, however indirectly, for ours.

    Jobs that store their steps at the same moment all see the circle, and the greatest key gives way.
    """
    deadline = time.monotonic() + (_RIVAL_SECONDS if are_stored else 0.0)
    while circle := _circle(client, steps, turns):
        if circle[-1] == max(circle) or time.monotonic() >= deadline:
            keys = " waits for ".join(repr(owner_key(key)) for _, key in [circle[-1], *circle])
            raise KeyDeadlock(
                f"The replacement could wait for ever: group_key {keys}. "
                "Retry the job, and have replacements take other keys in one order only."
            )
        time.sleep(_RIVAL_SECONDS / 40)


def _circle(client: Client, steps: Iterable[NewJob], turns: Turns) -> list[_Line]:
    """The lines that wait for each other, if any do, ending with one that is held for the steps."""
    held = set(_held(turns))
    paths = {line: [line] for line in _lines(steps)} if held else {}
    reached = list(paths)
    for line in reached:
        if line in held:
            if _are_all_limited(client, paths[line]):
                return paths[line]
            continue
        waiting = (step for step in client.scan(Query(tag=_tag(line))) if step.state in _UNADMITTED)
        for further in _lines(waiting):
            if further not in paths:
                paths[further] = [*paths[line], further]
                reached.append(further)
    return []


def _held(turns: Turns) -> Iterator[_Line]:
    return ((queue, key) for queue, stand_ins in turns.items() for key in stand_ins)


def _lines(steps: Iterable[NewJob | JobRecord]) -> Iterator[_Line]:
    return ((step.queue, step.links.group_key) for step in steps if step.links and step.links.group_key)


def _are_all_limited(client: Client, lines: Iterable[_Line]) -> bool:
    """A key with only a rate makes no job wait for another to end."""
    limits = client.store.limits("group")
    own = (
        limits.get(Scope("group", queue, owner_key(key))) or limits.get(Scope("group", queue))
        for queue, key in lines
    )
    return all(each is None or each.concurrency is not None for each in own)


def _tag(line: _Line) -> str:
    return f"chervil.holding:{uuid5(NAMESPACE_OID, repr(line))}"
