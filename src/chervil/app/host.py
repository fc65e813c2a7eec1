"""What the worker asks of an app whose tasks belong to another library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from chervil.app.base import Celery

if TYPE_CHECKING:
    from chervil.app.execution import TaskExecutor
    from chervil.app.outcomes import Outcomes
    from chervil.store.records import ClaimedJob, Outcome, SourceKind
    from chervil.worker.config import Flags, WorkerConfig
    from chervil.worker.control import WorkerContext
    from chervil.worker.control.commands import ControlCommands
    from chervil.worker.lifecycle_signals import Relay
    from chervil.worker.runner import Adapter


class HostApp(Celery, ABC):
    """Stands for a foreign app. Its own tasks only describe the foreign ones to the supervisor."""

    @abstractmethod
    def refusals(self) -> list[str]:
        """Returns a sentence for each part of the app that a worker would skip."""

    @abstractmethod
    def prepare_worker(self, flags: Flags) -> WorkerConfig:
        """Runs the app's start-up code. Raises `ImproperlyConfigured` if there are refusals."""

    @abstractmethod
    def banner_rows(self) -> dict[str, list[str]]:
        """Returns the rows that it adds to the worker's banner, or replaces there."""

    @abstractmethod
    def open_relay(self, config: WorkerConfig) -> Relay:
        """Returns what tells the app of the worker's life."""

    @abstractmethod
    def open_adapter(
        self, source: SourceKind, hostname: str, executor: Callable[[str], TaskExecutor], outcomes: Outcomes
    ) -> Adapter:
        """Returns the runner's adapter for the jobs of this source."""

    @abstractmethod
    def interrupted(self, job: ClaimedJob) -> Outcome:
        """Hands back a job that the worker has stopped through no fault of the job's."""

    @abstractmethod
    def revoked_ids(self) -> Collection[str]:
        """Returns the set to which the app's own code adds the ids that must not run."""

    @abstractmethod
    def revoked_stamps(self) -> Mapping[str, Any]:
        """Returns the map to which the app's own code adds the stamps of the jobs that must not run."""

    @abstractmethod
    def announce_signal(self, adapter: Adapter, job: ClaimedJob, signal: int) -> None:
        """Tells the app that a running job is revoked, before the job gets a signal that it may handle."""

    @abstractmethod
    def commands(self, parts: WorkerContext, control: ControlCommands) -> object:
        """Returns an object whose public attributes are control commands. They outrank the worker's own."""
