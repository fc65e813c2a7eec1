"""Every error that Chervil raises. Where Celery has a name for one, it is the same name.

The module also has the rest of Celery's names, so that code which catches them still imports.
"""

from __future__ import annotations

import builtins
import sys
from datetime import datetime
from types import TracebackType
from typing import Any, ClassVar, NoReturn


class ChervilError(Exception):
    """The base of Chervil's errors. `is_retryable` says whether the same call may work later."""

    is_retryable: ClassVar[bool] = False
    stored: dict[int, str]
    """After `delay_many` or `add_bulk`: the ids of the jobs that were stored, by position in the call."""
    uncertain: dict[int, str]
    """Like `stored`, for the jobs that may or may not have been stored."""


CeleryError = ChervilError


class TaskError(ChervilError):
    """The base of the errors that are about one task or its result."""


class ImproperlyConfigured(ChervilError, ValueError):
    """A setting or URL cannot be used."""


class MissingExtra(ImproperlyConfigured, ImportError):
    """A feature needs a package that is not installed. The message names the extra to install."""

    @classmethod
    def naming(cls, feature: str, extra: str, module: str | None = None) -> MissingExtra:
        # `module` is what could not be imported. The default is that of the `ImportError` being handled.
        module = module or getattr(sys.exception(), "name", None)
        needed = f"{module!r}, which" if module else "a package that"
        return cls(f"{feature} needs {needed} is not installed. Run: pip install 'chervil[{extra}]'")


class InvalidOption(ChervilError, ValueError, TypeError):
    """An option of a call is unknown, out of range, or cannot be honoured."""


class OperationalError(ChervilError):
    """The base of the errors that come from a store or a broker."""


class StoreError(OperationalError):
    """The store refused, and will refuse again: a wrong password, a foreign file, a newer format."""


class StoreUnavailable(OperationalError):
    """The store or broker could not be reached, or did not answer in time. It is retryable.

    An enqueue that raises this may still have been stored. Give an id or a `unique_key` to resend it safely.
    """

    is_retryable = True


class StoreFull(StoreUnavailable):
    """The store has no memory or disk left for new jobs. It is retryable."""


class MessageRefused(OperationalError):
    """The broker refused a message: it is too large, or its queue is missing, full or denied."""


class ResultRefused(ChervilError):
    """The result backend did not take a result, for its size, its value or its key, and never will."""


class DuplicateJob(ChervilError):
    """A job with this id has not ended yet, or the id belongs to another queue or task."""


class UnknownParent(ChervilError):
    """`depends_on` names a job that the store does not have, or whose outcome it will not keep."""


class KeyDeadlock(ChervilError):
    """A job's replacement and another job each wait for the other's `group_key`. It is retryable."""

    is_retryable = True


class ScheduleError(ChervilError):
    """A stored schedule does not exist, belongs to running code, or has no scheduler."""


class LeaseLost(ChervilError):
    """This process no longer holds the job: its lease ran out and it was handed on, or it was removed."""


class RefreshNeeded(ChervilError):
    """An async job does not have this field until you call `await job.refresh()`."""


class EncodeError(ChervilError, TypeError):
    """A value cannot be serialized: it has an unsupported type, a cycle, or too many levels of nesting."""


class DecodeError(ChervilError, ValueError):
    """A payload cannot be read: it is damaged, nested too deeply, or repeats too many YAML aliases."""


class PayloadTooLarge(ChervilError, ValueError):
    """Arguments or a result exceed `max_payload_bytes`, or a job's output exceeds `max_stream_bytes`."""


class ContentDisallowed(DecodeError):
    """The content type is not in `accept_content`, so the bytes were left unread."""


class SignatureInvalid(DecodeError):
    """The payload is unsigned, was altered, or was made with another key or for another job."""


class UnknownEncoding(DecodeError):
    """This process lacks a payload's serializer, compression, type or key. It is retryable.

    A process that was deployed later may have it, so the job waits for `unknown_task_grace` before it fails.
    """

    is_retryable = True


class QueueNotFound(TaskError, KeyError):
    """The queue is not in `task_queues`, and `task_create_missing_queues` is off."""

    __str__ = Exception.__str__


class NotRegistered(TaskError, KeyError):
    """No task has this name. It is retryable."""

    is_retryable = True

    def __str__(self) -> str:
        return f"No task is registered as {self.args[0]!r}. Import its module in the worker, or fix the name."


class TimeoutError(TaskError, builtins.TimeoutError):
    """The wait ended before the job did. It is retryable."""

    is_retryable = True


class WaitTimeout(TaskError):
    """The signal that `wait_for` waited for did not come in time."""

    step = ""  # the name of that wait, with its number if it is a repeat


class SignalRefused(ChervilError):
    """A signal was not stored: its job is unknown, has ended, or has had too many."""


class WorkerUnreachable(ChervilError):
    """No worker answered a command, or a request for a job's stack."""


class TooManySteps(TaskError):
    """A job has more than 10,000 steps, sleeps and waits."""


class ResultExpired(ChervilError):
    """The job was enqueued, but its record is no longer kept.

    A result that was made from a bare id can tell this only on a `Chervil` app with a store, and only for
    an id that Chervil made. Any other such result goes on waiting.
    """


class WaitInsideTask(ChervilError, RuntimeError):
    """A task blocked on another job's result, which can leave no worker free to run that job."""


class WaitInsideTransaction(ChervilError, RuntimeError):
    """Code waited for a job that cannot run until the code's own transaction commits."""


class RemoteError(Exception):
    """Stands for a task's exception whose class this process has not imported."""

    is_retryable = False


class RemoteTraceback(ChervilError):
    """The `__cause__` of a task's exception: its traceback in the worker."""


class TaskRevokedError(TaskError):
    """The job was cancelled, or expired before it could start."""


class DependencyFailed(TaskError):
    """The job did not run, because one that it depends on did not succeed."""


class ChordError(DependencyFailed):
    """A chord's body did not run, because a member did not succeed."""


class JobFailed(ChervilError):
    """The reason that was given to `job.fail` as text."""


class WorkerLostError(ChervilError):
    """The process that ran the job died, and the job may not run again."""


class TimeLimitExceeded(ChervilError):
    """The job ran past its hard time limit and was stopped."""


class SoftTimeLimitExceeded(ChervilError):
    """Raised inside a task at its soft time limit, so that it can clean up."""


class MaxRetriesExceededError(TaskError):
    """The task asked for a retry and has none left."""

    def __init__(self, *args: object, task_args: Any = (), task_kwargs: Any = None) -> None:
        super().__init__(*args)
        self.task_args, self.task_kwargs = task_args, task_kwargs or {}


class TaskPredicate(ChervilError):
    """The base of the exceptions that a task raises to tell its worker what to do."""


class Retry(TaskPredicate):
    """Raised by `retry`: the job runs again `when` seconds from now, or at that time. It is retryable."""

    is_retryable = True

    def __init__(
        self,
        message: str | None = None,
        exc: BaseException | None = None,
        when: float | datetime | None = None,
    ) -> None:
        super().__init__(message, exc, when)
        self.message, self.exc, self.when = message, exc, when

    def __str__(self) -> str:
        timing = f"at {self.when}" if isinstance(self.when, datetime) else f"in {self.when or 0:g}s"
        return self.message or f"Retry {timing}" + (f": {self.exc!r}" if self.exc else "")


class Ignore(TaskPredicate):
    """Raise this in a task to end its job with no result, in the state that `update_state` last gave.

    The jobs that wait for it are cancelled, except those with `on_parent_failure="run"`.
    """


class Replaced(Ignore):
    """Raised by `Task.replace`: the job ends as `signature` does."""

    def __init__(self, signature: Any) -> None:
        super().__init__("Replaced by another signature.")
        self.signature = signature


class Reject(TaskPredicate):
    """Raise this in a task to make its job a dead letter, or with `requeue` to return it to its queue.

    The next run then finds `request.delivery_info["redelivered"]` set.
    """

    def __init__(self, reason: object = None, requeue: bool = False) -> None:
        super().__init__(reason, requeue)
        self.reason, self.requeue = reason, requeue


class Parked(BaseException):
    """Ends an attempt whose job now waits in the store. `except Exception` does not catch it."""

    is_retryable: ClassVar[bool] = False

    def __init__(self, delay: float) -> None:
        super().__init__(delay)
        self.delay = delay
        self.awaits: tuple[str, ...] = ()  # as in `Rewrite`, with `seen` and `deadline`
        self.seen: int | None = None
        self.deadline: float | None = None

    def __str__(self) -> str:
        return f"Parked for {', '.join(self.awaits)}"


class Snooze(Parked):
    """Raised by `snooze`: the job runs again after `delay` seconds, and uses no retry."""

    pauses: tuple[str, ...] = ()  # the named limits that start nothing meanwhile

    def __str__(self) -> str:
        return f"Snoozed for {self.delay:g}s"


# The rest are Celery's. Chervil never raises them, but programs raise, catch and filter them by name.


class SecurityError(ChervilError): ...


class AlreadyRegistered(TaskError): ...


class IncompleteStream(TaskError): ...


class InvalidTaskError(TaskError): ...


class Terminated(ChervilError): ...


class BackendError(ChervilError): ...


class BackendGetMetaError(BackendError): ...


class BackendStoreError(BackendError): ...


class CeleryCommandException(ChervilError): ...


class WorkerShutdown(SystemExit): ...


class WorkerTerminate(SystemExit): ...


class CeleryWarning(UserWarning): ...


class AlwaysEagerIgnored(CeleryWarning): ...


class DuplicateNodenameWarning(CeleryWarning): ...


class DuplicateTaskNameWarning(CeleryWarning): ...


class FixupWarning(CeleryWarning): ...


class NotConfigured(CeleryWarning): ...


class SecurityWarning(CeleryWarning): ...


class CDeprecationWarning(DeprecationWarning): ...


class CPendingDeprecationWarning(PendingDeprecationWarning): ...


def reraise(kind: object, error: BaseException, traceback: TracebackType | None = None) -> NoReturn:
    raise error.with_traceback(traceback)
