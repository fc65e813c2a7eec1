"""Compiles a signature to a graph of steps and edges. It does no I/O, and alters no signature."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from chervil.app.request import Request
from chervil.app.signalling import WAIT_FOR
from chervil.canvas.primitives import chain, chord, chunks, group, is_empty_chain, is_empty_group
from chervil.canvas.signatures import CALLBACK_OPTIONS, Signature
from chervil.client.plan import id_maker, read_when
from chervil.exceptions import InvalidOption
from chervil.store.common import pages
from chervil.store.records import MAX_BATCH_JOBS, Edge, When
from chervil.utils import units

# Built-in steps. Their names are stored in jobs.
COLLECT = "chervil.collect"  # returns its input
JOIN = "chervil.join"  # only waits; as an input, it stands for the list of its parents' results
PAGE = "chervil.page"  # as JOIN, for a stretch of a list that is too long for one job's edges
PLUMBING = (COLLECT, JOIN, PAGE, WAIT_FOR)


class Input(StrEnum):
    """What a step is given ahead of its own arguments."""

    ONE = "one"  # its parent's result
    ALL = "all"  # the list of its parents' results
    FAILURE = "failure"  # the failure that ended its parent


class Step(Struct, kw_only=True, gc=False):
    id: str
    task: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    options: dict[str, Any] = {}
    parents: tuple[Edge, ...] = ()
    place: dict[str, Any] = {}  # the fields of `JobOptions` that tell it where it stands in the workflow


class Node(Struct, eq=False):
    """A part of a workflow that has a result: one step, or a group, which has no job of its own."""

    id: str
    parent: Node | None = None
    members: list[Node] | None = None


class Graph(Struct):
    """A compiled workflow. In both collections, an item comes after all that it refers to."""

    steps: dict[str, Step]
    nodes: list[Node]
    result: Node
    given_ids: list[str]
    chords: list[tuple[str, str | None]]  # as in `JobOptions`

    def descend_from(self, request: Request) -> None:
        """Gives the steps that a running task adds its root, its stamps and its place in a chord."""
        for step in self.steps.values():
            step.place = {"parent_id": request.id, **step.place, "root_id": request.root_id}
            if request.stamps:
                step.place["stamps"] = request.stamps | step.place.get("stamps", {})
        if request.options.workflow_key is not None:
            _give_key(self.steps.values(), request.options.workflow_key)
        if request.options.chord and self.result.members is None:
            self.steps[self.result.id].place["chord"] = request.options.chord

    def stand_for(self, request: Request) -> None:
        """Marks the last step of a replacement with the id of the job whose ending it decides."""
        for step in self.steps.values():
            step.place["nesting"] = request.replaced_task_nesting + 1
        if self.result.members is None:
            self.steps[self.result.id].place["stands_for"] = request.options.stands_for or request.id


# Options that are not handed on to steps. Celery's own signatures carry the last two.
_NOT_INHERITED = frozenset({"task_id", *CALLBACK_OPTIONS, "connection", "throw", "reply_to", "group_index"})
_START_OPTIONS = ("countdown", "eta", "expires", "depends_on", "on_parent_failure")
_MOST_CHORDS = 100  # that an errback lists. After a failure in another, it is told of the member itself.

_End = tuple[
    str, list[tuple[str, str | None]], str | None
]  # a step, its errback's `chords`, and the step before


class _Incoming(Struct, frozen=True):
    """What a signature's first steps are given: the previous result, and added arguments and options."""

    source: Node | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    options: dict[str, Any] = {}
    drops_value: bool = False  # the source is waited for, and its value is not passed
    on_failure: bool = False
    place: dict[str, Any] = {}


def compile_canvas(canvas: Signature) -> Graph:
    compiler = _Compiler(id_maker(canvas.app.conf))
    return compiler.graph(compiler.whole(canvas))


def compile_onto(canvas: Signature, next_id: Callable[[], str], job_id: str) -> tuple[Graph, Step]:
    """Also gives the step that the job `job_id` must become in order to end with the canvas's value."""
    compiler = _Compiler(next_id)
    result = compiler.whole(canvas)
    last = Step(id=job_id, task=COLLECT)
    compiler.attach(last, _Incoming(result), When.SUCCESS)
    return compiler.graph(result), last


class _Compiler:
    def __init__(self, next_id: Callable[[], str]) -> None:
        self._next_id = next_id
        self._steps: dict[str, Step] = {}
        self._nodes: list[Node] = []
        self._given_ids: list[str] = []
        self._funnels: set[Node] = set()
        self._bodies: list[tuple[str, str | None]] = []  # of chords, each with the step before its header
        self._spans: dict[Node, tuple[int, int]] = {}  # of a group's member: its stretch of `_bodies`

    def graph(self, result: Node) -> Graph:
        return Graph(self._steps, self._nodes, result, self._given_ids, self._bodies[-_MOST_CHORDS:])

    def whole(self, canvas: Signature) -> Node:
        try:
            return self._add(canvas, _Incoming())
        except RecursionError:
            raise InvalidOption(
                "The workflow is nested too deeply, or contains itself. Join its stages in one chain."
            ) from None

    def _add(self, sig: Signature, incoming: _Incoming, given_id: str | None = None) -> Node:
        sig = sig.group() if type(sig) is chunks else sig
        incoming, given_id = _entering(sig, incoming), given_id or sig.id
        first_body, first_node = len(self._bodies), len(self._nodes)
        if sig.subtask_type is None:
            node = self._call(sig.task, incoming, given_id)
        elif isinstance(sig, group):
            node = self._group(sig.tasks, incoming, given_id)
        elif isinstance(sig, chord):
            node = self._chord(sig, incoming, given_id)
        else:
            assert isinstance(sig, chain)
            node = self._chain(sig.tasks, incoming, given_id)
        if sig.options:
            self._add_callbacks(sig, incoming.source, node, first_body)
            if sig.subtask_type is not None and (key := sig.options.get("group_key")) is not None:
                _give_key(
                    (self._steps[each.id] for each in self._nodes[first_node:] if each.members is None), key
                )
        return node

    def _call(self, task: str, incoming: _Incoming, given_id: str | None = None) -> Node:
        step = Step(id=given_id or self._next_id(), task=task, args=incoming.args, kwargs=incoming.kwargs)
        step.options = options = incoming.options
        if given_id:
            self._given_ids.append(given_id)
        if names := options.get("stamped_headers"):
            step.place["stamps"] = {name: options.get(name) for name in names}
        if "stamped_headers" in options:
            step.options = _without(options, ["stamped_headers", *(names or ())])
        if incoming.source is not None:
            self.attach(step, incoming, When.FAILURE if incoming.on_failure else read_when(options))
        return self._node(self._keep(step), incoming.source)

    def _chain(self, steps: Sequence[Signature], incoming: _Incoming, given_id: str | None) -> Node:
        if not steps:
            raise InvalidOption("A chain needs at least one step.")
        steps = chain_steps(steps)
        for step in steps[:-1]:
            incoming = _Incoming(self._add(step, incoming))
        return self._add(steps[-1], incoming, given_id)

    def _chord(self, sig: chord, incoming: _Incoming, given_id: str | None) -> Node:
        if is_empty_chain(body := body_of(sig)):
            return self._add(sig.header, incoming, given_id)
        header = self._add(
            sig.header, replace(incoming, options=_without(incoming.options, ["on_parent_failure"]))
        )
        options = _without(incoming.options, _START_OPTIONS[:-1])
        return self._add(body, _Incoming(header, options=options), given_id)

    def _group(self, members: Sequence[Signature], incoming: _Incoming, given_id: str | None) -> Node:
        nodes: list[Node] = []
        whole = Node(given_id or self._next_id(), incoming.source, nodes)
        if incoming.source is not None and incoming.source.members is not None and len(members) > 1:
            self._funnels.add(funnel := self._funnel(incoming, members))
            incoming = replace(incoming, source=funnel)
        if whole.parent is not None and whole.parent.members is not None:
            incoming = replace(incoming, place=incoming.place | {"starts_group_body": True})
        for member in members:
            first_body = len(self._bodies)
            node = self._add(member, incoming)
            self._spans[node] = first_body, len(self._bodies)
            is_nested = member.subtask_type == "group" or type(member) is chunks
            nodes += (node.members or ()) if is_nested else [node]  # Celery flattens these
        if not nodes and (incoming.source or incoming.options):
            # What follows an empty group must still wait for what came before it.
            return self._call(COLLECT, replace(incoming, args=([],), kwargs={}, drops_value=True), given_id)
        for index, node in enumerate(nodes):
            if node.members is None:
                self._steps[node.id].place.update(group=whole.id, group_index=index)
        self._nodes.append(whole)
        if given_id:
            self._given_ids.append(given_id)
        return whole

    def _funnel(self, incoming: _Incoming, members: Sequence[Signature]) -> Node:
        """Puts one step between two groups, so that they need m + n edges and not m * n."""
        assert incoming.source is not None
        when = read_when(incoming.options)
        is_read = not (incoming.drops_value or all(member.immutable for member in members))
        # Failures cannot be stored as a value, so members that accept them read the list for themselves.
        if is_read and when is When.SUCCESS:
            return self._call(COLLECT, _Incoming(incoming.source))
        return self._node(self._single(incoming.source, when), incoming.source)

    def _add_callbacks(self, sig: Signature, source: Node | None, node: Node, first_body: int) -> None:
        if errbacks := sig.callbacks("link_error"):
            # An errback does not run for a failure that came before all that it guards.
            before = self._step_before(source)
            is_own = sig.subtask_type is None and source is not None and before == source.id
            ends = list(self._ends(node, first_body, len(self._bodies), before))
            for index, (end, chords, before) in enumerate(ends):
                place: dict[str, Any] = {"chords": chords or None}
                place |= {"needs_own_failure": True} if is_own else {"needs_success_of": before}
                for position, errback in enumerate(errbacks):
                    own = errback.clone(task_id=None) if index else errback
                    placed = place | {"link_index": position or None}
                    self._add(own, _Incoming(self._node(end, None), on_failure=True, place=placed))
        for position, callback in enumerate(sig.callbacks("link")):
            self._add(callback, _Incoming(node, place={"is_callback": True, "link_index": position or None}))

    def _ends(self, node: Node, start: int, stop: int, before: str | None) -> Iterator[_End]:
        """The last steps of a signature, which any failure reaches. As in Celery, each has the errbacks.

        A failure ahead of a group reaches all its members, and only the first reports it.
        """
        if node.members is None:
            yield node.id, self._bodies[max(start, stop - _MOST_CHORDS) : stop], before
        for index, member in enumerate(node.members or ()):
            own_start, own_stop = self._spans[member]
            if index:
                start, before = own_start, self._step_before(node)
            yield from self._ends(member, start, own_stop, before)

    def attach(self, step: Step, incoming: _Incoming, when: When) -> None:
        source = incoming.source
        assert source is not None
        if source.members is None:
            step.parents, kind = (Edge(source.id, when),), Input.FAILURE if incoming.on_failure else Input.ONE
        else:
            self._wait_for_all(step, [self._single(member, when) for member in source.members], when)
            kind = Input.ALL
        if step.parents:
            step.place["parent_id"] = step.parents[-1].parent
        if not incoming.drops_value:
            step.place["input"] = kind.value
        step.place |= incoming.place
        if (source.members is not None or source in self._funnels) and step.task not in PLUMBING:
            self._bodies.append((step.id, self._step_before(source)))

    def _step_before(self, node: Node | None) -> str | None:
        """The step that must succeed before what follows `node` starts. A body starts with its header."""
        while node and (node.members is not None or node in self._funnels):
            node = node.parent
        return node.id if node else None

    def _wait_for_all(self, step: Step, ids: Sequence[str], when: When) -> None:
        while len(ids) > MAX_BATCH_JOBS:
            ids = [self._barrier(PAGE, page, when) for page in pages(ids)]
        step.parents = tuple(Edge(parent, when) for parent in ids)
        for parent in ids:  # a chord's body is the last to wait for its header, after any callbacks
            self._steps[parent].place["chord"] = step.id

    def _single(self, node: Node, when: When) -> str:
        if node.members is None:
            return node.id
        return self._barrier(JOIN, [self._single(member, when) for member in node.members], when)

    def _barrier(self, task: str, ids: Sequence[str], when: When) -> str:
        step = Step(id=self._next_id(), task=task)
        self._wait_for_all(step, ids, when)
        return self._keep(step)

    def _keep(self, step: Step) -> str:
        last = step.parents and self._steps[step.parents[-1].parent]
        step.place["root_id"] = last.place["root_id"] if last else step.id
        if self._steps.setdefault(step.id, step) is not step:
            raise InvalidOption(f"Two steps have the id {step.id}. Use a frozen signature only once.")
        return step.id

    def _node(self, step_id: str, parent: Node | None) -> Node:
        self._nodes.append(node := Node(step_id, parent))
        return node


def _give_key(steps: Iterable[Step], key: object) -> None:
    """Gives a workflow's `group_key` to the steps that have none of their own."""
    name = units.name("group_key", key)
    for step in steps:
        if step.task not in PLUMBING:
            step.options = {**step.options, "group_key": step.options.get("group_key") or name}
            step.place.setdefault("workflow_key", name)


def _entering(sig: Signature, incoming: _Incoming) -> _Incoming:
    """Adds the signature's own arguments and options to those that come in."""
    options = incoming.options | _without(sig.options, _NOT_INHERITED) if sig.options else incoming.options
    if sig.immutable:
        return replace(incoming, args=sig.args, kwargs=sig.keywords, options=options, drops_value=True)
    return replace(
        incoming, args=(*incoming.args, *sig.args), kwargs=sig.keywords | incoming.kwargs, options=options
    )


def stored_names(name: str | None) -> tuple[str | None, ...]:
    """Those under which to look for the jobs of this name, since a replaced job is stored as `COLLECT`."""
    return (name,) if name in (None, COLLECT) else (name, COLLECT)


def body_of(sig: chord) -> Signature:
    if sig.body is None:
        raise InvalidOption("The chord has no body. Write chord(header, body) or chord(header)(body).")
    return sig.body


def chain_steps(steps: Sequence[Signature]) -> Sequence[Signature]:
    """As in Celery, a chain skips an empty group, and takes a group of one for its member."""
    if len(steps) < 2:
        return steps
    return [_unrolled(step) for step in steps if not is_empty_group(step)] or steps[-1:]


def _unrolled(step: Signature) -> Signature:
    if step.subtask_type != "group" or len(step.parts) != 1:
        return step
    alone = chain(step.parts, immutable=step.immutable, **_without(step.options, ["task_id"]))
    alone.args, alone.keywords = step.args, step.keywords
    return alone


def _without(options: dict[str, Any], names: Sequence[str] | frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names and value is not None}
