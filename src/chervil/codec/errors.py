"""Exceptions as plain data, in Celery's form, and back."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import lru_cache
from types import ModuleType
from typing import Any

from chervil import exceptions
from chervil.codec.limits import MAX_BYTES
from chervil.codec.serializers import JSON, find_serializer
from chervil.exceptions import ChervilError, RemoteError
from chervil.utils.redaction import brief, encodable

# The encoded size past which an exception's arguments are cut, and that of its attributes.
MAX_MESSAGE_BYTES = 32 * 2**10
MAX_ATTRIBUTE_BYTES = 4 * 2**10
MAX_GROUP_MEMBERS = 16

_MAX_TEXT_CHARACTERS = 4_000
_CUT = "... [cut]"
_CELERY_MODULES = ("celery.exceptions", "billiard.exceptions")
_FROM_BILLIARD = ("SoftTimeLimitExceeded", "TimeLimitExceeded", "WorkerLostError")
_OS_FIELDS = ("errno", "strerror", "filename", "filename2")
_ALWAYS_JSON = (str, float, bool, type(None))


def describe_error(exc: BaseException, serializer: str = "json", for_celery: bool = False) -> dict[str, Any]:
    """An exception as data that `serializer` can always encode.

    Beside Celery's three keys there may be `exc_attributes`, `exc_text` and, for a group, `exc_members`,
    which Celery ignores. With `for_celery`, our own errors bear the modules that Celery's clients catch.
    """
    return _Describer(serializer, for_celery).describe(exc)


def rebuild_error(described: object) -> Exception:
    """The exception described. This imports nothing, and calls nothing but an `Exception` subclass."""
    if not isinstance(described, dict) or not isinstance(name := described.get("exc_type"), str):
        return RemoteError(f"The job failed, and its error cannot be read: {brief(described, repr)}")
    module = described.get("exc_module")
    module = module if isinstance(module, str) else "builtins"
    message = described.get("exc_message", ())
    args = tuple(message) if isinstance(message, list | tuple) else (message,)
    text = described.get("exc_text")
    kind: Any = _find_class(module, name)
    if kind is not None:
        with suppress(Exception):
            if issubclass(kind, BaseExceptionGroup):
                members = [rebuild_error(member) for member in described["exc_members"]]
                error: Exception = ExceptionGroup.__new__(kind, args[0], members)
            else:
                error = _construct(kind, args) or _allocate(kind, args)
            _restore_attributes(error, described.get("exc_attributes"))
            return _with_text(error, text)
    try:
        return _with_text(_stand_in(module, name)(*args), text)
    except ValueError:  # No class can bear this name.
        return RemoteError(*args)


class _Describer:
    """Describes one exception. The members of a group share its allowance of bytes."""

    def __init__(self, serializer: str, for_celery: bool) -> None:
        self._serializer = serializer
        self._for_celery = for_celery
        self._message_room = MAX_MESSAGE_BYTES
        self._attribute_room = MAX_ATTRIBUTE_BYTES
        self._member_room = MAX_GROUP_MEMBERS

    def describe(self, exc: BaseException) -> dict[str, Any]:
        name, module = type(exc).__qualname__, str(type(exc).__module__)
        if self._for_celery and module == exceptions.__name__:
            module = "billiard.exceptions" if name in _FROM_BILLIARD else "celery.exceptions"
        described: dict[str, Any] = {
            "exc_type": name,
            "exc_message": self._arguments(exc),
            "exc_module": module,
        }
        with suppress(Exception):
            if attributes := self._attributes(exc):
                described["exc_attributes"] = attributes
        if (text := _own_text(exc)) and (size := self._size(text)) and size <= self._message_room:
            described["exc_text"] = text
            self._message_room -= size
        if isinstance(exc, BaseExceptionGroup):
            taken = exc.exceptions[: self._member_room]
            self._member_room -= len(taken)
            described["exc_members"] = [self.describe(member) for member in taken]
        return described

    def _arguments(self, exc: BaseException) -> list[Any]:
        kept = []
        # A subclass may have put anything in the place of `args`.
        for arg in vars(BaseException)["args"].__get__(exc):
            size = self._size(arg)
            if size is None or size > self._message_room:
                arg = _as_text(arg, self._message_room)
                size = self._size(arg) or len(arg)
            if size > self._message_room:
                # In proportion, as escapes can make text several times longer when it is encoded.
                kept.append(arg[: len(arg) * self._message_room // size] + _CUT)
                self._message_room = 0
                break
            kept.append(arg)
            self._message_room -= size
        return kept

    def _attributes(self, exc: BaseException) -> dict[str, Any]:
        """The small public attributes, which a constructor cannot always work out from `args`."""
        found = {name: value for name, value in vars(exc).items() if not name.startswith("_")}
        if isinstance(exc, OSError):
            implied = dict(zip(_OS_FIELDS, exc.args, strict=False)) if len(exc.args) == 2 else {}
            found |= {
                name: value for name in _OS_FIELDS if (value := getattr(exc, name)) != implied.get(name)
            }
        kept = {}
        for name, value in found.items():
            size = self._size({name: value})
            if size is not None and size <= self._attribute_room:
                kept[name] = value
                self._attribute_room -= size
        return kept

    def _size(self, value: object) -> int | None:
        """The value's encoded size, or None if it would not come back from inside a stored error."""
        try:
            serializer = find_serializer(self._serializer)
            data = serializer.dumps([value], MAX_BYTES)
            if serializer is not JSON or type(value) not in _ALWAYS_JSON:
                serializer.loads(data)
                serializer.dumps([[[[[[[[value]]]]]]]])
        except ChervilError:
            return None
        return len(data)


def _as_text(value: object, limit: int) -> str:
    """Text that every serializer takes, cut just past the limit."""
    return encodable(brief(value, str if type(value) is str else repr, limit + 1))


def _own_text(exc: BaseException) -> str | None:
    """What the class's own `__str__` says, if it has one: that may need more than is stored."""
    owner = next(base for base in type(exc).__mro__ if "__str__" in vars(base))
    if owner.__module__ not in ("builtins", exceptions.__name__) or hasattr(owner, "_rebuilt_from"):
        with suppress(Exception):
            text = _as_text(str(exc), _MAX_TEXT_CHARACTERS)
            return text if len(text) <= _MAX_TEXT_CHARACTERS else text[:_MAX_TEXT_CHARACTERS] + _CUT
    return None


def _with_text(error: Exception, text: object) -> Exception:
    """Makes it say `text`. One that would not by itself becomes an instance of a subclass that does."""
    if isinstance(text, str) and text != (_own_text(error) or Exception.__str__(error)):
        kind: Any = type(error)
        error.__class__ = _saying_text(kind)
        vars(error)["_stored_text"] = text
    return error


@lru_cache(maxsize=256)
def _saying_text(kind: type[Exception]) -> type[Exception]:
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__slots__": (),
        "__str__": lambda self: self._stored_text,
        "__repr__": lambda self: f"{kind.__name__}({self._stored_text!r})",
        "__reduce__": lambda self: (rebuild_error, (describe_error(self),)),
        "_rebuilt_from": kind,
    }
    return type(kind.__name__, (kind,), members)


def _find_class(module: str, name: str) -> type[Exception] | None:
    if module in _CELERY_MODULES and name in vars(exceptions):
        module = exceptions.__name__
    found: Any = sys.modules.get(module)
    # Namespaces are read directly: getattr and isinstance would wake lazy modules and proxies.
    for part in name.split("."):
        if issubclass(type(found), ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        elif issubclass(type(found), type):
            found = type.__getattribute__(found, "__dict__").get(part)
        else:
            return None
    return found if issubclass(type(found), type) and issubclass(found, Exception) else None


def _construct(kind: type[Exception], args: tuple[Any, ...]) -> Exception | None:
    """An instance from the class's own constructor, if that takes `args` and leaves them as they are."""
    with suppress(Exception):
        error = kind(*args)
        if type(error) is kind and error.args == args:
            return error
    return None


def _allocate(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    """An instance made by the class's built-in ancestor, so that none of its own code runs."""
    ancestor: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: Exception = ancestor.__new__(kind)
    error.args = args
    if isinstance(error, OSError) and len(args) == 2:
        error.errno, error.strerror = args
    return error


def _restore_attributes(error: Exception, attributes: object) -> None:
    for name, value in attributes.items() if isinstance(attributes, dict) else ():
        if isinstance(error, OSError) and name in _OS_FIELDS:
            setattr(error, name, value)
        elif (
            isinstance(name, str)
            and not name.startswith("_")
            and not callable(getattr(type(error), name, None))
        ):
            vars(error)[name] = value


@lru_cache(maxsize=256)
def _stand_in(module: str, name: str) -> type[RemoteError]:
    return type(name.rpartition(".")[2], (RemoteError,), {"__module__": module, "__qualname__": name})
