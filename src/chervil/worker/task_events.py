"""Words for Celery's events, made where the value or the error is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from chervil import signals
from chervil.app.execution import ExceptionInfo
from chervil.broker.protocol.control import TEXT_LENGTH, shown
from chervil.store.records import ClaimedJob, SourceKind
from chervil.telemetry import hooks
from chervil.utils.redaction import ShortRepr, brief

if TYPE_CHECKING:
    from chervil.app import Chervil
    from chervil.app.task import Task

_TRACEBACK_LENGTH = 8 * TEXT_LENGTH
_ENCRYPTED = "(encrypted)"

_short = ShortRepr()
vars(_short).update(
    maxlevel=4, maxlist=50, maxtuple=50, maxdict=50, maxset=50, maxstring=TEXT_LENGTH, maxother=200
)


class TaskEvents(hooks.Observer):
    """While events are on, puts each ending into words: the value or the error, and a traceback."""

    def __init__(self, app: Chervil) -> None:
        self.accounts: dict[str, tuple[str, str | None]] = {}  # by job id, until they are taken
        self._is_secret = bool(app.conf.encryption_keys)

    def observe(self, is_on: bool) -> None:
        """Only the failures that no task raised, which are all that a supervisor has."""
        if is_on != (self in hooks.observers):
            (hooks.observers.append if is_on else hooks.observers.remove)(self)

    def switch(self, is_on: bool) -> None:
        self.observe(is_on)
        for each, receiver in (
            (signals.task_success, self._succeeded),
            (signals.task_failure, self._raised),
            (signals.task_retry, self._retried),
        ):
            (each.connect if is_on else each.disconnect)(receiver)

    def failed(self, job: ClaimedJob, error: BaseException, will_retry: bool) -> None:
        if job.id not in self.accounts and job.source != SourceKind.EAGER:
            self._note_error(job.id, error, ExceptionInfo(error).traceback)

    def _succeeded(self, sender: Task, result: Any, **_: Any) -> None:
        if (job := sender.request.job) is not None:  # and not a task that this one ran with `apply`
            text = _ENCRYPTED if self._is_secret else shown(brief(result, _short.repr, 4 * TEXT_LENGTH))
            self.accounts[job.id] = text, None

    def _raised(self, sender: Task, exception: BaseException, einfo: Any, **_: Any) -> None:
        if (job := sender.request.job) is not None:
            self._note_error(job.id, exception, einfo and einfo.traceback)

    def _retried(self, sender: Task, reason: Any, einfo: Any, **_: Any) -> None:
        self._raised(sender, reason.exc or reason, einfo)

    def _note_error(self, job_id: str, error: BaseException, traceback: str | None) -> None:
        if self._is_secret:
            self.accounts[job_id] = f"{type(error).__name__}({_ENCRYPTED!r})", None
        else:
            ending = traceback and shown(traceback[-4 * _TRACEBACK_LENGTH :], 4 * _TRACEBACK_LENGTH)
            self.accounts[job_id] = (
                shown(brief(error, repr, 4 * TEXT_LENGTH)),
                ending and ending[-_TRACEBACK_LENGTH:],
            )
