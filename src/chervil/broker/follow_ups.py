"""What follows from each way in which a message's task can end. This runs in a child."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import msgspec

from chervil import states
from chervil.broker import canvas
from chervil.broker.broker import Broker
from chervil.broker.compose import Dispatch, Sending
from chervil.broker.dead_letters import dead_letter
from chervil.broker.headers import Label
from chervil.broker.protocol import Message, ResultMessage, TaskMessage
from chervil.broker.protocol.results import EXTENDED_FIELDS
from chervil.broker.protocol.tasks import Signature
from chervil.broker.results import ChordPart, CountingBackend, EncodedResult, ResultBackend, Tree
from chervil.broker.transports import OutgoingMessage
from chervil.client.plan import random_id
from chervil.client.settings import Settings
from chervil.exceptions import (
    ChervilError,
    ChordError,
    DecodeError,
    OperationalError,
    RemoteError,
    ResultExpired,
    TaskRevokedError,
)

log = logging.getLogger("chervil.worker")

# Calls an errback here if it takes the failure's details, and says whether it did.
CallErrback = Callable[[Signature, TaskMessage, BaseException, str | None], bool]

pack = msgspec.msgpack.Encoder().encode

# Stamps stand beside these in a stored result, and must not take the place of one.
_OWN_FIELDS = frozenset(
    {"task_id", "status", "result", "traceback", "date_done", "children", *EXTENDED_FIELDS}
    | {"group_id", "parent_id", "periodic_task_name", "stamped_headers"}
)


class Effects(msgspec.Struct, array_like=True, gc=False):
    """All that must be written before a message is acknowledged. It travels packed, in `Outcome.effects`."""

    results: list[EncodedResult] = []
    messages: list[OutgoingMessage] = []
    label: Label | None = None  # instead of those: the message is yet to run, and this says what it is


def result_of(task: TaskMessage, state: str, value: Any, traceback: str | None = None) -> ResultMessage:
    result = ResultMessage(task.id, state, value, traceback)
    if state in states.READY_STATES:
        result.date_done = datetime.now(UTC)
    if task.group_id:
        result.extra["group_id"] = task.group_id
    if task.parent_id:
        result.extra["parent_id"] = task.parent_id
    return result


def extended(conf: Settings, task: TaskMessage, result: ResultMessage, **known: Any) -> ResultMessage:
    """Under `result_extended`, every state says what was called."""
    if conf.result_extended and task.task:
        result.extra |= {"name": task.task, "retries": task.retries, **known}
        if entry := task.headers.get("periodic_task_name"):
            result.extra["periodic_task_name"] = entry
        if not conf.encryption_keys:
            result.extra |= {"args": task.args, "kwargs": task.kwargs}
        stamps, names = task.headers.get("stamps"), task.headers.get("stamped_headers")
        if isinstance(stamps, dict) and isinstance(names, list | tuple):
            names = [name for name in names if isinstance(name, str)]
            result.extra["stamped_headers"] = names
            result.extra |= {name: stamps[name] for name in (stamps.keys() & names) - _OWN_FIELDS}
    return result


def stored(backend: ResultBackend, task: TaskMessage, result: ResultMessage) -> EncodedResult:
    """A failure must be recorded even if its exception cannot be."""
    try:
        return EncodedResult(task.id, backend.encode(result), task.reply_to, result.status)
    except ChervilError:
        if result.status not in states.EXCEPTION_STATES:
            raise
    stand_in = RemoteError(f"{type(result.result).__name__}, which could not be stored")
    data = backend.encode(result_of(task, result.status, stand_in))
    return EncodedResult(task.id, data, task.reply_to, result.status)


def show_state(
    broker: Broker,
    running: TaskMessage | None,
    task_id: str | None,
    state: str,
    value: Any,
    traceback: str | None = None,
    **known: Any,
) -> None:
    """Writes a state at once: the running task's, or that of the task with this id."""
    task = running if running and task_id in (None, running.id) else TaskMessage("", id=task_id or "")
    if backend := broker.backend:
        result = extended(broker.conf, task, result_of(task, state, value, traceback), **known)
        backend.write([stored(backend, task, result)])


class FollowUps:
    """Of one ending. Most effects are left for the supervisor's batch; a chord's are applied at once."""

    def __init__(
        self,
        broker: Broker,
        sending: Sending,
        call_errback: CallErrback,
        task: TaskMessage,
        worker: str,
        queue: str | None,
    ) -> None:
        self.effects = Effects()
        self._broker = broker
        self._backend = broker.backend
        self._sending = sending
        self._call_errback = call_errback
        self._task = task
        self._worker = worker
        self._queue = queue

    def record(self, task: TaskMessage, result: ResultMessage) -> None:
        if self._backend:
            queue = self._queue if task is self._task else None  # a later step was never sent
            result = extended(self._broker.conf, task, result, worker=self._worker, queue=queue)
            self.effects.results.append(stored(self._backend, task, result))

    def flush(self) -> None:
        broker, messages = self._broker, self.effects.messages
        broker.write(self.effects.results)
        refused = broker.follow_up(messages)
        self.effects = Effects()
        for index, refusal in refused.items():
            outgoing = messages[index]
            task = broker.tasks.parse(Message.from_envelope(outgoing.envelope))
            log.error("Task %s[%s] is not run: %s", task.task, task.id, refusal)
            queue = outgoing.route.queue or broker.conf.task_default_queue
            after = FollowUps(broker, self._sending, self._call_errback, task, self._worker, queue)
            after.failed(states.FAILURE, refusal, None, is_kept=True)
            after.effects.messages.append(dead_letter(broker.conf, queue, outgoing.envelope, refusal))
            after.flush()

    def start(self, sigs: Sequence[Signature], args: Sequence[Any] = ()) -> None:
        task = self._task
        priority = task.priority if self._broker.conf.task_inherit_parent_priority else None
        lineage = {"root_id": task.root_id or task.id, "parent_id": task.id, "priority": priority}
        dispatch = Dispatch(self._broker, self._sending, is_foreign=True, **lineage)
        for sig in sigs:
            dispatch.add(sig, args)
        self.effects.messages += dispatch.ready()

    def succeeded(
        self, value: Any, own_result: EncodedResult | None, chain: Any, callbacks: Any, chord: Any
    ) -> None:
        """`chain`, `callbacks` and `chord` are the request's, as the task left them.

        Raises, having written nothing, if what follows cannot be sent.
        """
        task = self._task
        if chain or callbacks:
            self.start([*map(canvas.normal, callbacks or ()), *_later_steps(chain)], (value,))
        if not chain:
            self._cancel(_later_steps(task.chain))
        if own_result:
            self.effects.results.append(own_result)
        if task.chord and not chord:
            self._cancel([canvas.normal(task.chord)])
        else:
            self._report(task, ResultMessage(task.id, states.SUCCESS, value))

    def ignored(self) -> None:
        """Nothing runs after a task that raised `Ignore`, and whoever waits for those steps is told."""
        task = self._task
        self._cancel([*_later_steps(task.chain), *([canvas.normal(task.chord)] if task.chord else ())])

    def failed(self, state: str, error: BaseException, traceback: str | None, is_kept: bool) -> None:
        task = self._task
        if is_kept:
            self.record(task, result_of(task, state, error, traceback))
        with _despite_mistakes(task):
            self._report(task, ResultMessage(task.id, state, error))
        with _despite_mistakes(task):
            for later in _later_steps(task.chain):
                self._never_runs(later, state, error, traceback)
        if state == states.FAILURE:
            self._call_errbacks(task, error, traceback)

    def replaced(self, replacement: Signature, chain: Any, callbacks: Any, errbacks: Any) -> None:
        """The replacement's last task takes over this one's id, and its place in any workflow."""
        task = self._task
        whole = canvas.with_one_end(canvas.normal(replacement))
        canvas.guard(whole, errbacks or ())
        if stamps := task.headers.get("stamps"):
            for step in canvas.tasks_in(whole):
                names = [*stamps, *step["options"].get("stamped_headers", ())]
                step["options"] = stamps | step["options"] | {"stamped_headers": list(dict.fromkeys(names))}
        nesting = {"replaced_task_nesting": (task.headers.get("replaced_task_nesting") or 0) + 1}
        for step in canvas.tasks_in(whole):
            step["options"]["headers"] = (step["options"].get("headers") or {}) | nesting
        [last] = canvas.tails(whole)
        canvas.add_callbacks(last, "link", callbacks or ())
        place = {"chord": task.chord, "group_id": task.group_id, "group_index": task.group_index}
        inherited = {"task_id": task.id, "reply_to": task.reply_to, **place}
        last["options"] |= {option: value for option, value in inherited.items() if value is not None}
        self.start([canvas.in_order([whole, *_later_steps(chain)])])
        if not chain:
            self._cancel(_later_steps(task.chain))

    def finish_chord(self, body: Signature, members: Sequence[Any]) -> None:
        """`members` are results, in lists as they nest."""
        whole = canvas.normal(body)
        try:
            self.start([whole], (_values(members),))
        except OperationalError:
            raise
        except ChervilError as problem:
            error = problem if isinstance(problem, ChordError) else ChordError(f"Callback error: {problem!r}")
            log.error("The chord whose body is %s failed: %s", body["task"], error)
            self._never_runs(whole, states.FAILURE, error, None)
            # As in Celery, the members of a group are told of the member's own error.
            for first, is_member in canvas.first_guarded(whole):
                self._call_errbacks(_as_message(first), (is_member and error.__cause__) or error, None)

    def _cancel(self, sigs: list[Signature]) -> None:
        """Their chords are not told, since a body would then fail and call its errbacks."""
        seen = set()
        for sig in sigs:
            for step in map(_as_message, canvas.tasks_in(sig)):
                self.record(step, result_of(step, states.REVOKED, TaskRevokedError("revoked")))
                if step.chord and step.group_id not in seen:
                    seen.add(step.group_id)
                    sigs.append(canvas.normal(step.chord))

    def _never_runs(self, sig: Signature, state: str, error: BaseException, traceback: str | None) -> None:
        steps = [_as_message(step) for step in canvas.tasks_in(sig)]
        for step in steps:
            self.record(step, result_of(step, state, error, traceback))
        last_ids = {tail["options"]["task_id"] for tail in canvas.tails(sig)}
        for step in steps:
            if step.id in last_ids:
                self._report(step, ResultMessage(step.id, state, error))

    def _call_errbacks(self, task: TaskMessage, error: BaseException, traceback: str | None) -> None:
        for errback in task.errbacks or ():
            self.flush()  # an errback may read the result, or never return
            with _despite_mistakes(task):
                if not self._call_errback(errback, task, error, traceback):
                    self.start([canvas.normal(errback)], (task.id,))

    def _report(self, task: TaskMessage, result: ResultMessage) -> None:
        backend = self._backend
        if not (task.chord and task.group_id and isinstance(backend, CountingBackend)):
            return
        self.flush()  # whoever finishes the chord may read the members' results
        if backend.count_part(ChordPart(task.group_id, task.group_index, result)):
            self.finish_chord(task.chord, _members(backend, task.group_id))
            self.flush()
            backend.close_chord(task.group_id)


def next_ids(callbacks: Any, chain: Any) -> Iterator[str]:
    """The ids of a task's callbacks and of its next step. One that has none is given it here."""
    for step in (*(callbacks or ()), *(chain or ())[-1:]):
        options = step.get("options") if isinstance(step, Mapping) else None
        if isinstance(options, dict) and (step.get("subtask_type") is None or "task_id" in options):
            yield options.setdefault("task_id", random_id())


def read_tree(backend: ResultBackend, members: Sequence[Tree]) -> list[Any]:
    """Each member's result, or what is wrong with it, or None if it has none."""
    ids = list(_ids(members))
    found = iter(zip(ids, backend.read(ids), strict=True))

    def read(tree: Tree) -> Any:
        if tree[1] is not None:
            return [read(member) for member in tree[1]]
        task_id, data = next(found)
        try:
            return backend.decode(task_id, data) if data else None
        except ChervilError as error:
            return ResultMessage(task_id, states.FAILURE, error)

    return [read(member) for member in members]


def all_ready(members: Sequence[Any]) -> bool:
    return all(
        all_ready(each) if isinstance(each, list) else each is not None and each.status in states.READY_STATES
        for each in members
    )


def _members(backend: CountingBackend, group_id: str) -> list[Any]:
    try:
        if tree := backend.restore_group(group_id):
            return read_tree(backend, tree[1])
        parts = backend.chord_parts(group_id)
    except DecodeError as error:
        return [ResultMessage(group_id, states.FAILURE, error)]
    # Reports are neither signed nor readable when encrypted, and results are.
    return (
        read_tree(backend, [((part.task_id, None), None) for part in parts])
        if backend.format.has_keys
        else parts
    )


def _values(members: Sequence[Any]) -> list[Any]:
    values = []
    for member in members:
        if member is None:
            raise ResultExpired("A member's result has expired. Raise result_expires.")
        if not isinstance(member, list) and member.status != states.SUCCESS:
            cause = member.result if isinstance(member.result, BaseException) else None
            raise ChordError(f"Dependency {member.task_id} raised {member.result!r}") from cause
        values.append(_values(member) if isinstance(member, list) else member.result)
    return values


def _ids(members: Sequence[Tree]) -> Iterator[str]:
    for (task_id, _), nested in members:
        yield from (task_id,) if nested is None else _ids(nested)


def _later_steps(chain: Sequence[Signature] | None) -> list[Signature]:
    return [canvas.in_order([canvas.normal(step) for step in reversed(chain)])] if chain else []


def _as_message(step: Signature) -> TaskMessage:
    get = step["options"].get
    return TaskMessage(
        step["task"],
        step["args"],
        step["kwargs"],
        get("task_id"),
        group_id=get("group_id"),
        group_index=get("group_index"),
        reply_to=str(get("reply_to") or "") or None,
        errbacks=get("link_error"),
        chord=get("chord"),
    )


@contextmanager
def _despite_mistakes(task: TaskMessage) -> Iterator[None]:
    """One malformed step must not keep the others from hearing of a failure."""
    try:
        yield
    except OperationalError:
        raise
    except Exception:
        log.exception("Not all that follows %s[%s] could be told of its failure", task.task, task.id)
