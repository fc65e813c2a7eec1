"""Checks a task's calls against its function, and converts their values by its annotations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from inspect import Parameter
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

from chervil.codec import json
from chervil.codec.serializers import PICKLE_NAMES
from chervil.codec.typed import Converter, annotations_of, by_field_name, converter_for
from chervil.exceptions import EncodeError, InvalidOption
from chervil.utils.imports import require, signature_of

if TYPE_CHECKING:
    from pydantic import BaseModel

    from chervil.app.producer import Arguments
    from chervil.app.request import Request
    from chervil.app.task import Task

_PLAIN = json.SCALARS | {list, tuple, dict}


def checker_for(function: Callable[..., Any]) -> Callable[..., None]:
    """An empty function with the same parameters: calling it is 30 times faster than `Signature.bind`."""
    # A decorator may supply arguments of its own, so the outermost signature is the one that counts.
    signature = signature_of(function, follow_wrapped=False)
    bare = [
        parameter.replace(
            annotation=parameter.empty,
            default=parameter.empty if parameter.default is parameter.empty else None,
        )
        for parameter in signature.parameters.values()
    ]
    scope: dict[str, Any] = {}
    exec(f"def check{inspect.Signature(bare)}: pass", scope)
    check: Callable[..., None] = scope["check"]
    check.__qualname__ = getattr(function, "__name__", "task")
    return check


def without_clashes(
    task: Task, request: Request, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> tuple[Sequence[Any] | None, Mapping[str, Any] | None]:
    """A new argument takes the place of the old one, whether that was given by position or by keyword."""
    if (args is None) == (kwargs is None):
        return args, kwargs
    parameters = signature_of(task.run).parameters.values()
    places = {
        each.name: index
        for index, each in enumerate(parameters)
        if each.kind is Parameter.POSITIONAL_OR_KEYWORD
    }
    positions = list(request.args if args is None else args)
    keywords = request.kwargs if kwargs is None else kwargs
    if not (clashes := {name for name in keywords if places.get(name, len(positions)) < len(positions)}):
        return args, kwargs
    for name in clashes if args is None else ():
        positions[places[name]] = keywords[name]
    return positions, {name: value for name, value in keywords.items() if name not in clashes}


def types_of(task: Task) -> CallTypes | None:
    """None if nothing of the task's is converted, so that plain calls cost no more."""
    if task.app.conf.is_celery or not task.typing:
        return None
    hints = annotations_of(task.run)
    return CallTypes(task, hints) if any(map(converter_for, hints.values())) else None


class CallTypes:
    """The converters of one task's parameters and result."""

    def __init__(self, task: Task, hints: Mapping[str, Any]) -> None:
        self._task = task
        outermost = signature_of(task.run, follow_wrapped=False)
        is_variadic = any(each.kind is Parameter.VAR_POSITIONAL for each in outermost.parameters.values())
        self._signature = signature_of(task.run) if is_variadic else outermost
        self._is_decorated = self._signature is not outermost and hasattr(task.run, "__wrapped__")
        self._parameters = parameters = self._signature.parameters
        self._places = [name for name, each in parameters.items() if each.kind < Parameter.VAR_POSITIONAL]
        self._rest = {each.kind: name for name, each in parameters.items()}
        self._converters = {
            name: converter for name, hint in hints.items() if (converter := converter_for(hint))
        }
        # Under `pydantic=True`, `with_models` validates these, with the task's options, and dumps the result.
        has_models = getattr(task, "pydantic", False)
        self._left = {name for name, hint in hints.items() if has_models and _model_in(hint)[0]}
        self._result = None if "return" in self._left else self._converters.get("return")

    def dump(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], serializer: str | None = None, inputs: int = 0
    ) -> Arguments:
        """Checks a call, and returns it as plain data. A workflow will put `inputs` values before `args`."""
        return (
            (args, kwargs) if self.is_pickled(serializer) else self._convert(self._dump, args, kwargs, inputs)
        )

    def load(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return self._convert(self._load, args, kwargs, 0)

    def is_pickled(self, serializer: str | None) -> bool:
        """Pickle carries the objects themselves."""
        return (serializer or self._task.serializer) in PICKLE_NAMES

    def dump_result(self, value: Any) -> Any:
        """The work is done, so plain data that does not fit the annotation is kept as it is."""
        if self._result is None or self._task.app.conf.result_serializer in PICKLE_NAMES:
            return value
        try:
            return self._result.dump(value)
        except TypeError as error:
            with suppress(EncodeError):
                json.dumps(value)
                return value
            raise TypeError(f"The result of {self._task.name} does not fit its annotation: {error}") from None

    def load_result(self, data: Any) -> Any:
        if self._result and type(data) in _PLAIN:
            with suppress(TypeError):
                return self._result.load(data)
        return data

    def _dump(self, name: str, converter: Converter, value: Any) -> Any:
        is_left = json.has_own_form(type(value)) or (name in self._left and type(value) in _PLAIN)
        return value if is_left else converter.dump(value)

    def _load(self, name: str, converter: Converter, value: Any) -> Any:
        """An object that came by pickle or by `apply` is passed on, whatever its class."""
        return converter.load(value) if type(value) in _PLAIN and name not in self._left else value

    def _convert(
        self,
        convert: Callable[[str, Converter, Any], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: int,
    ) -> Arguments:
        def one(name: str | None, value: Any) -> Any:
            if name not in self._converters or (value is None and self._parameters[name].default is None):
                return value
            try:
                return convert(name, self._converters[name], value)
            except TypeError as error:
                kind = InvalidOption if convert == self._dump else TypeError  # the caller's mistake is both
                raise kind(f"The argument {name!r} of {self._task.name} is wrong: {error}") from None

        places, rest = self._places[inputs:], self._rest.get(Parameter.VAR_POSITIONAL)
        if self._is_decorated and not self._binds((*[None] * inputs, *args), kwargs):
            places, rest = [], None  # the decorator supplies arguments, so the positions are not known
        others = self._rest.get(Parameter.VAR_KEYWORD)
        return (
            tuple(one(places[at] if at < len(places) else rest, value) for at, value in enumerate(args)),
            {key: one(key if key in self._parameters else others, value) for key, value in kwargs.items()},
        )

    def _binds(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True


def with_models(
    function: Callable[..., Any], options: Mapping[str, Any], is_celery: bool
) -> Callable[..., Any]:
    """Wraps a `pydantic=True` task, to validate its model arguments and dump its result."""
    require("pydantic", "pydantic=True", "pydantic")
    signature = signature_of(function)
    strict, context = bool(options.get("pydantic_strict")), options.get("pydantic_context")
    dumping = {"mode": "json", **(options.get("pydantic_dump_kwargs") or {})}
    naming = {} if is_celery else by_field_name()  # which is how a caller dumps a model
    # On first use, since an annotation may name a class that is defined further down.
    hints = cache(lambda: annotations_of(function))

    def validated(args: Any, kwargs: Any) -> inspect.BoundArguments:
        call = signature.bind(*args, **kwargs)
        for name, value in call.arguments.items():
            model, is_optional = _model_in(hints().get(name))
            if model and not (is_optional and value is None):
                call.arguments[name] = model.model_validate(value, strict=strict, context=context, **naming)
        return call

    def dumped(value: Any) -> Any:
        model, _ = _model_in(hints().get("return"))
        return value.model_dump(**dumping) if model and isinstance(value, model) else value

    def run(*args: Any, **kwargs: Any) -> Any:
        call = validated(args, kwargs)
        return dumped(function(*call.args, **call.kwargs))

    async def arun(*args: Any, **kwargs: Any) -> Any:
        call = validated(args, kwargs)
        return dumped(await function(*call.args, **call.kwargs))

    wrapper: Any = wraps(function)(arun if inspect.iscoroutinefunction(function) else run)
    wrapper.__signature__ = signature  # so that calls are still checked in the caller
    return wrapper  # type: ignore[no-any-return]


def _model_in(hint: Any) -> tuple[type[BaseModel] | None, bool]:
    """The model in `Model` or `Model | None`, and whether it is the latter."""
    from pydantic import BaseModel

    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kind, *others = [member for member in members if member is not NoneType] or [None]
    is_model = (
        not others and get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)
    )
    return kind if is_model else None, NoneType in members
