"""`app.backend`: results by id in the words of Celery's backends, on a store or a broker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from chervil import states
from chervil.app.request import running_request
from chervil.app.result_sets import GroupResult
from chervil.client.status import Status, TaskMeta
from chervil.codec.errors import describe_error, rebuild_error
from chervil.exceptions import TaskRevokedError
from chervil.utils import units
from chervil.utils.unsupported import refusing

if TYPE_CHECKING:
    from chervil.app import Chervil


@refusing("Backend")
class AppResults:
    """Reads and writes the states of jobs. A `request` that Celery's methods take is not needed here."""

    READY_STATES = states.READY_STATES
    UNREADY_STATES = states.UNREADY_STATES
    EXCEPTION_STATES = states.EXCEPTION_STATES
    supports_native_join = True

    def __init__(self, app: Chervil) -> None:
        self.app = self._results_of = app

    def as_uri(self) -> str:
        """The URL at which results are kept, with no password."""
        return self.app.client.results_location

    @property
    def expires(self) -> float | None:
        """The seconds for which a result is kept."""
        return units.time_limit("result_expires", self.app.conf.result_expires)

    def ensure_chords_allowed(self) -> None:
        """Raises `NotImplementedError`, as Celery does, if the app has nowhere to join a chord."""
        if not self.app.is_eager and not self.app.client.joins_chords:
            raise NotImplementedError("A chord needs a store, or a result backend that workers can read.")

    def get_task_meta(self, task_id: str, cache: bool = True) -> dict[str, Any]:
        """The job's state, result, traceback and time of ending, under Celery's keys."""
        result = self.app.AsyncResult(task_id)
        status = result._status()
        meta = {"task_id": task_id, "status": status.state, "result": status.value}
        if status.state == states.PENDING:
            return meta
        meta |= {"traceback": status.traceback, "children": result.children, "date_done": result.date_done}
        if self.app.conf.result_extended:
            fields = ("name", "args", "kwargs", "worker", "retries", "queue")
            meta |= {field: getattr(result, field) for field in fields}
            [record] = self.app.client.results([task_id])
            if isinstance(record, TaskMeta) and (names := record.details.get("stamped_headers")):
                stamps = {name: value for name, value in record.details.items() if name in names}
                meta = stamps | meta | {"stamped_headers": names}
        return meta

    def get_state(self, task_id: str) -> str:
        """The job's state."""
        return self.app.AsyncResult(task_id).state

    get_status = get_state

    def get_result(self, task_id: str) -> Any:
        """The job's value or exception. Does not wait."""
        return self.app.AsyncResult(task_id).result

    def get_traceback(self, task_id: str) -> str | None:
        """The traceback of the job's exception, as text."""
        return self.app.AsyncResult(task_id).traceback

    def get_children(self, task_id: str) -> list[Any] | None:
        """The results of what the job sent."""
        return self.app.AsyncResult(task_id).children

    def store_result(
        self, task_id: str, result: Any, state: str, traceback: str | None = None, request: object = None
    ) -> Any:
        """Sets what `AsyncResult(task_id)` shows, and returns `result`.

        On a store, only a job can end itself: to end one that exists raises `InvalidOption`.
        """
        task_id, running = units.name("task_id", task_id), running_request()
        if running and running.adapter and running.id == task_id:
            running.adapter.update_state(running, task_id, state, result)
        else:
            self.app.client.store_status(task_id, Status(state, result, traceback))
        return result

    def mark_as_started(self, task_id: str, **meta: Any) -> None:
        """Stores the state STARTED."""
        self.store_result(task_id, meta, states.STARTED)

    def mark_as_done(self, task_id: str, result: Any, request: object = None) -> None:
        """Stores the state SUCCESS."""
        self.store_result(task_id, result, states.SUCCESS)

    def mark_as_failure(
        self, task_id: str, exc: BaseException, traceback: str | None = None, request: object = None
    ) -> None:
        """Stores the state FAILURE. It calls no errback."""
        self.store_result(task_id, exc, states.FAILURE, traceback)

    def mark_as_retry(
        self, task_id: str, exc: BaseException, traceback: str | None = None, request: object = None
    ) -> None:
        """Stores the state RETRY. It sends nothing."""
        self.store_result(task_id, exc, states.RETRY, traceback)

    def mark_as_revoked(self, task_id: str, reason: str = "", request: object = None) -> None:
        """Stores the state REVOKED. On a store, it cancels the job if there is one."""
        if not self.app.control.revoke_in_store(task_id).cancelled:
            self.store_result(task_id, TaskRevokedError(reason), states.REVOKED)

    def forget(self, task_id: str) -> None:
        """Removes the result of a job that has ended."""
        self.app.AsyncResult(task_id).forget()

    def save_group(self, group_id: str, result: GroupResult) -> GroupResult:
        """Like `GroupResult.save`, under this id."""
        return GroupResult(group_id, result, app=self.app).save()

    def restore_group(self, group_id: str, cache: bool = True) -> GroupResult | None:
        """The group that was saved under this id, if any."""
        return GroupResult.restore(group_id, app=self.app)

    def delete_group(self, group_id: str) -> None:
        """Undoes `save_group`."""
        GroupResult(group_id, app=self.app).delete()

    def prepare_exception(self, exc: BaseException) -> dict[str, Any]:
        """An exception as plain data."""
        return describe_error(exc)

    def exception_to_python(self, exc: Any) -> BaseException | None:
        """The reverse of `prepare_exception`."""
        return exc if exc is None or isinstance(exc, BaseException) else rebuild_error(exc)
