"""Chains, groups, chords and maps, and `signature()`, which rebuilds any of them from its dict form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from chervil.canvas.signatures import Signature, SignatureOptions, has_callbacks
from chervil.client.plan import id_maker
from chervil.exceptions import InvalidOption
from chervil.utils import units
from chervil.utils.imports import signature_of
from chervil.utils.redaction import quoted
from chervil.utils.unsupported import refuse, refusing

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

# A chain's steps as a linked list. A longer chain shares its prefix, so `|` in a loop takes linear time.
_Rope = tuple["_Rope | None", Sequence[Signature]]


@refusing("composite Signature")
class _Composite(Signature):
    def __init__(self, first: Sequence[Signature], app: Chervil | None, options: Mapping[str, Any]) -> None:
        app = app or (first[0]._app if first else None)
        super().__init__(f"celery.{self.subtask_type}", app=app, **options)

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._named_parts() | ({"kwargs": self.keywords} if self.keywords else {})

    @kwargs.setter
    def kwargs(self, kwargs: Mapping[str, Any]) -> None:
        raise InvalidOption("A workflow's kwargs hold its steps. Build a new one, or use clone(kwargs=...).")

    def _named_parts(self) -> dict[str, Any]:
        return {"tasks": self.parts}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.apply_async(args, kwargs)


class chain(_Composite):
    """Steps that run in order, each given the result of the one before. `a | b` is `chain(a, b)`."""

    subtask_type = "chain"

    def __init__(self, *tasks: Any, app: Chervil | None = None, **options: Unpack[SignatureOptions]) -> None:
        steps = _members(tasks, app)
        super().__init__(steps, app, options)
        self._tasks: list[Signature] | None = None
        self._rope: _Rope | None = None
        for step in steps:
            if not isinstance(step, chain) or step.args or step.keywords or step.options or step.immutable:
                self._rope = self._rope, (step,)
            elif self._rope is None and step._tasks is None:
                self._rope = step._rope
            else:
                self._rope = self._rope, tuple(step.tasks)

    @property
    def tasks(self) -> list[Signature]:
        if self._tasks is None:
            runs, rope = [], self._rope
            while rope is not None:
                rope, run = rope
                runs.append(run)
            self._tasks, self._rope = [step for run in reversed(runs) for step in run], None
        return self._tasks

    @tasks.setter
    def tasks(self, steps: Iterable[Signature]) -> None:
        self._tasks, self._rope = signatures_in(steps, self._app), None

    @property
    def parts(self) -> Sequence[Signature]:
        return self.tasks

    def _copy_parts(self) -> None:
        self._tasks = [step.clone() for step in self.tasks]

    def _fix_ids(self, own_id: str | None = None) -> None:
        for step in self.tasks:
            step._fix_ids((self.id or own_id) if step is self.tasks[-1] else None)

    def __or__(self, other: Signature) -> Signature:
        last = self._rope[1] if self._rope else self.tasks
        if not (last and is_empty_group(last[-1])):
            return super().__or__(other)
        # The step after an empty fan-out is given an empty list.
        longer = self.clone()
        longer.tasks[-1] |= other
        return longer

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.tasks)) or "chain()"


class group(_Composite):
    """Steps that run side by side: `group(add.s(n, n) for n in range(9))`. Sending gives a `GroupResult`.

    A group inside a group is flattened. In `group(a, b) | group(c, d)`, both `c` and `d` are given the list
    of the results of `a` and `b`.
    """

    subtask_type = "group"
    _option_order = "add_to_parent producer link link_error"

    def __init__(self, *tasks: Any, app: Chervil | None = None, **options: Unpack[SignatureOptions]) -> None:
        self.tasks = _members(tasks, app)
        if len(tasks) == 1 and isinstance(only := tasks[0], group) and not (only.args or only.options):
            self.tasks = list(only.tasks) if not (only.keywords or only.immutable) else self.tasks
        super().__init__(self.tasks, app, options)

    @property
    def parts(self) -> Sequence[Signature]:
        return self.tasks

    def link_error(self, sig: Signature) -> Signature:
        """Like `Signature.link_error`."""
        return super().link_error(sig)

    def link(self, sig: Signature) -> Signature:
        """Adds a callback for when all have succeeded. It is given their values only if it needs them."""
        super().link(_after_group(sig, self.app))
        return sig

    def _called(self, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Signature:
        if has_callbacks(options):
            raise TypeError("A group's call takes no link or link_error. Use a chord, or on_error().")
        return super()._called(args, kwargs, options)

    def skew(self, start: float = 1.0, stop: float | None = None, step: float = 1.0) -> group:
        """Gives the members rising countdowns, up to `stop`."""
        self._copy_parts()
        for index, member in enumerate(self.tasks):
            countdown = start + index * step
            member.set(countdown=countdown if stop is None else min(countdown, stop))
        return self

    def _copy_parts(self) -> None:
        self.tasks = [member.clone() for member in self.tasks]

    def __or__(self, other: Signature) -> Signature:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.clone() if is_empty_chain(other) else chord(self, other)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.apply_async(args, **options)

    def __len__(self) -> int:
        """The number of members, as in Celery, so an empty group is false."""
        return len(self.tasks)

    def __repr__(self) -> str:
        return f"group({self.tasks!r})"


class chord(_Composite):
    """A header of steps that run side by side, then a body that is given the list of their results.

        chord([add.s(1, 2), add.s(3, 4)], total.s()).delay()

    If a step of the header fails, the body fails without running, unless it has
    `on_parent_failure="run"`.
    """

    subtask_type = "chord"
    _option_order = "task_id producer publisher connection router result_cls"

    def __init__(
        self,
        header: Any = (),
        *more: Any,
        body: Any = None,
        app: Chervil | None = None,
        **options: Unpack[SignatureOptions],
    ) -> None:
        refuse(task=options.get("task"))
        header = signature(header, app=app) if isinstance(header, Mapping) else header
        is_bare = isinstance(header, Signature) and not isinstance(header, group | chunks)
        # In chord(a, b), b is the body, as in Celery. In chord(a, b)(c), it is part of the header.
        self._is_pair = is_bare and len(more) == 1 and body is None
        if len(more) == 1 and body is None:
            body = more[0]
        elif more:
            header = [header, *more]
        self.header: Signature = header if isinstance(header, group | chunks) else group(header, app=app)
        self.body = maybe_signature(body, app)
        super().__init__([part for part in self.parts if part._app], app, options)

    @property
    def tasks(self) -> Sequence[Signature]:
        return self.header.parts

    @tasks.setter
    def tasks(self, members: Iterable[Signature]) -> None:
        self.header = group(members, app=self._app)

    @property
    def parts(self) -> Sequence[Signature]:
        return [self.header] if self.body is None else [self.header, self.body]

    def _named_parts(self) -> dict[str, Any]:
        is_bare_group = isinstance(self.header, group) and self.header == group(self.tasks)
        return {"kwargs": {}, "header": self.tasks if is_bare_group else self.header, "body": self.body}

    def _copy_parts(self) -> None:
        self.header, self.body = self.header.clone(), None if self.body is None else self.body.clone()

    def _fix_ids(self, own_id: str | None = None) -> None:
        is_last = self.body is not None and is_empty_chain(self.body)
        self.header._fix_ids((self.id or own_id) if is_last else None)
        if self.body is not None:
            self.body._fix_ids(self.id or own_id)

    def apply(
        self, args: Any = None, kwargs: Any = None, propagate: bool = True, body: Any = None, **options: Any
    ) -> Any:
        """Runs the header here, and then the body, or `body` in its place."""
        refuse(propagate=not propagate)
        whole = self._sharing_parts(None, None, {})
        whole.body = self.body if body is None else signature(body, app=self._app)
        return Signature.apply(whole, args, kwargs, **options)

    def link(self, callback: Signature) -> Signature:
        """Like `group.link` if the body is a group."""
        super().link(_after_group(callback, self.app) if isinstance(self.body, group) else callback)
        return callback

    def link_error(self, errback: Signature) -> Signature:
        """Under `task_allow_error_cb_on_chord_header`, each member of the header gets the errback too."""
        if self.app.conf.task_allow_error_cb_on_chord_header:
            self._copy_parts()
            for member in self.tasks:
                member.link_error(errback)
        return super().link_error(errback)

    def __call__(self, /, body: Any = None, **options: Any) -> Any:
        whole = self._sharing_parts(None, None, {})
        if body is not None:
            whole.header = group(*self.tasks, self.body) if self._is_pair else whole.header
            whole.body = signature(body, app=self._app)
        return whole.apply_async(**options)

    def __repr__(self) -> str:
        return f"chord({self.header!r}, {self.body!r})"


@refusing("composite Signature")
class _OverItems(Signature):
    builtin: ClassVar[str]

    def __init__(self, task: Any, it: Iterable[Any], app: Chervil | None = None, **options: Any) -> None:
        each = signature(task, app=app)
        super().__init__(
            self.builtin, (), {"task": dict(each), "it": list(it)}, options, immutable=True, app=each._app
        )

    def __call__(self, /, **options: Any) -> Any:
        return self.apply_async(**options)

    def _is_typed(self) -> bool:
        return signature(self.keywords["task"], app=self._app)._is_typed()


class xmap(_OverItems):
    """One job that calls a task with each item in turn."""

    builtin = "celery.map"


class xstarmap(_OverItems):
    """Like `xmap`, where each item is a tuple of arguments."""

    builtin = "celery.starmap"


class chunks(_OverItems):
    """A group of `xstarmap` jobs, of `n` items each."""

    builtin = "celery.chunks"

    def __init__(
        self, task: Any, it: Iterable[Any], n: int, app: Chervil | None = None, **options: Any
    ) -> None:
        super().__init__(task, it, app, **options)
        self.keywords["n"] = units.whole_number("The size of a chunk", n, 1)
        self._frozen: list[Signature] = []

    @property
    def parts(self) -> Sequence[Signature]:
        return self._frozen

    def _copy_parts(self) -> None:
        self._frozen = [part.clone() for part in self._frozen]

    def _fix_ids(self, own_id: str | None = None) -> None:
        self._frozen = self.group().tasks
        super()._fix_ids(own_id or id_maker(self.app.conf)())

    @classmethod
    def apply_chunks(cls, task: Any, it: Iterable[Any], n: int, app: Chervil | None = None) -> Any:
        """Makes the chunks and sends them."""
        return cls(task, it, n, app).delay()

    def group(self) -> group:
        task, items, size = (self.keywords[key] for key in ("task", "it", "n"))
        runs = (items[start : start + size] for start in range(0, len(items), size))
        members = self._frozen or [xstarmap(task, run, self._app) for run in runs]
        return group(members, app=self._app, **self.options)


def fits(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the task's function can be called with these arguments."""
    try:
        signature_of(task.run).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _after_group(callback: Signature, app: Chervil) -> Signature:
    [own] = signatures_in([callback], app)
    task = app.tasks.get(own.task)
    return own.clone().set(immutable=True) if task and fits(task, own.args, own.keywords) else own


def is_empty_chain(sig: Signature) -> bool:
    return isinstance(sig, chain) and not (sig._rope or sig._tasks)


def is_empty_group(sig: Signature) -> bool:
    return sig.subtask_type == "group" and not sig.parts and not sig.options.get("link")


MAPS = (xmap.builtin, xstarmap.builtin)
_OVER_ITEMS = {kind.builtin: kind for kind in (xmap, xstarmap, chunks)}


def signature(
    varies: Any, *parts: Any, app: Chervil | None = None, **options: Unpack[SignatureOptions]
) -> Signature:
    """Makes a signature of a task or its name, copies one, or rebuilds one from its dict form.

        signature("shop.charge", args=(order_id,), countdown=10).delay()

    `subtask` is another name for this function.
    """
    if isinstance(varies, Signature):
        return varies.clone()
    if not isinstance(varies, Mapping):
        return Signature(varies, *parts, app=app, **options)
    call = Signature(varies, app=app)
    try:
        built = _rebuilt(varies.get("subtask_type"), call, app)
    except KeyError as missing:
        raise InvalidOption(f"The dict form of {call.task} lacks {missing} in its kwargs.") from None
    built.args, built.options, built.immutable = call.args, call.options, call.immutable
    return built


subtask = signature


def maybe_signature(value: Any, app: Chervil | None = None) -> Signature | None:
    """Turns a dict form into a signature. A signature or None is returned as it is."""
    return None if value is None else signatures_in([value], app)[0]


def signatures_in(value: Any, app: Chervil | None) -> list[Signature]:
    """Takes one signature or several, each as itself or in its dict form."""
    items: list[Any] = (
        [value] if isinstance(value, Mapping) or not isinstance(value, Iterable) else list(value)
    )
    for index, item in enumerate(items):
        if isinstance(item, Signature):
            continue
        if not isinstance(item, Mapping):
            raise InvalidOption(f"A workflow is made of signatures, such as task.s(1), not {quoted(item)}.")
        items[index] = signature(item, app=app)
    return items


def _members(given: Sequence[Any], app: Chervil | None) -> list[Signature]:
    members = signatures_in(given[0] if len(given) == 1 else given, app)
    return [member for member in members if not is_empty_chain(member)]


def _rebuilt(kind: object, call: Signature, app: Chervil | None) -> Signature:
    fields = call.keywords
    built: Signature
    if call.task in _OVER_ITEMS:
        size = [fields["n"]] if call.task == chunks.builtin else []
        return _OVER_ITEMS[call.task](fields["task"], fields["it"], *size, app=app)  # type: ignore[misc]
    if kind is None:
        return call
    if kind == "chord":
        built = chord(fields["header"], body=fields.get("body"), app=app)
    elif kind in ("chain", "group"):
        built = (chain if kind == "chain" else group)(fields["tasks"], app=app)
    else:
        raise InvalidOption(f"There is no kind of signature called {quoted(kind)}.")
    built.keywords = dict(fields.get("kwargs") or ())
    return built


Stamps = Mapping[str, Any] | None


class StampingVisitor:
    """Passed to `Signature.stamp`, which calls a hook for each part. A hook may return stamps."""

    def on_signature(self, sig: Signature, **headers: Any) -> Stamps: ...

    def on_group_start(self, group: Signature, **headers: Any) -> Stamps: ...

    def on_group_end(self, group: Signature, **headers: Any) -> None: ...

    def on_chain_start(self, chain: Signature, **headers: Any) -> Stamps: ...

    def on_chain_end(self, chain: Signature, **headers: Any) -> None: ...

    def on_chord_header_start(self, sig: Signature, **headers: Any) -> Stamps: ...

    def on_chord_header_end(self, sig: Signature, **headers: Any) -> None: ...

    def on_chord_body(self, sig: Signature, **headers: Any) -> Stamps: ...

    def on_callback(self, callback: Signature, **headers: Any) -> Stamps: ...

    def on_errback(self, errback: Signature, **headers: Any) -> Stamps: ...


def stamp(sig: Signature, visitor: StampingVisitor | None, append: bool, stamps: Mapping[str, Any]) -> None:
    def visit(hook: str, shown: Signature = sig) -> dict[str, Any]:
        return {**stamps, **((visitor and getattr(visitor, hook)(shown, **stamps)) or {})}

    for option, hook in (("link", "on_callback"), ("link_error", "on_errback")):
        if callbacks := [callback.clone() for callback in sig.callbacks(option)]:
            sig.options[option] = callbacks
            for callback in callbacks:
                stamp(callback, visitor, append, visit(hook, callback))
    sig._copy_parts()
    if isinstance(sig, chord):
        stamp(sig.header, visitor, append, visit("on_chord_header_start"))
        visit("on_chord_header_end")
        if sig.body is not None:
            stamp(sig.body, visitor, append, visit("on_chord_body"))
    elif isinstance(sig, chain | group):
        inner = visit(f"on_{sig.subtask_type}_start")
        for part in sig.parts:
            stamp(part, visitor, append, inner)
        visit(f"on_{sig.subtask_type}_end")
    else:
        _write(sig.options, visit("on_signature"), append)


def _write(options: dict[str, Any], stamps: dict[str, Any], append: bool) -> None:
    """Stores stamps as Celery does: among the options, with their names in `stamped_headers`."""
    stamps.pop("stamped_headers", None)
    names = options.get("stamped_headers") or []
    for name, value in stamps.items():
        options[name] = [*_listed(value), *_listed(options[name])] if append and name in names else value
    options["stamped_headers"] = list(dict.fromkeys([*names, *stamps]))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
