"""The options of a call that travel with its job, for the worker to read. This is a stored format."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from chervil.codec import json
from chervil.codec.limits import MAX_BYTES
from chervil.exceptions import DecodeError, PayloadTooLarge
from chervil.store.records import ClaimedJob, Links, UniqueMode
from chervil.utils import units

MAX_OPTIONS_BYTES = 128 * 2**10


class JobOptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored as a JSON object of the fields that are set; for most jobs, as no bytes at all."""

    eta: float | None = None
    expires: float | None = None
    lifetime: float | None = None  # if `expires` was given in seconds: those, which count from `created_at`
    priority: int | None = None  # as the caller gave it; a record has it in the store's direction
    time_limit: float | None = None
    soft_time_limit: float | None = None
    stall_timeout: float | None = None
    ignore_result: bool | None = None
    keep_completed_count: int | None = None
    max_attempts: int | None = None  # set for every job that a queue added, and for no task's
    backoff: float | None = None
    root_id: str | None = None
    parent_id: str | None = None
    shadow: str | None = None
    argsrepr: str | None = None
    kwargsrepr: str | None = None
    headers: dict[str, Any] | None = None
    properties: dict[str, Any] | None = None
    # Where a step stands in its workflow.
    input: str | None = None  # a `canvas.graph.Input`
    input_from: int | None = None  # how many of its first parents are only waited for
    needs_own_failure: bool | None = None
    group: str | None = None
    group_index: int | None = None
    chord: str | None = None  # the step that waits for this one's group
    stamps: dict[str, Any] | None = None
    replaces: str | None = None  # the job whose replacement this step is part of
    # By queue, the group keys that are held by jobs which this step replaces, each with its stand-in.
    turns: dict[str, dict[str, str]] | None = None

    @property
    def reads_parents(self) -> bool:
        return bool(self.input or self.needs_own_failure)

    @property
    def is_task_call(self) -> bool:
        """Whether the job calls a task, and was not added by a queue."""
        return self.max_attempts is None

    def expires_at(self, created_at: float) -> float | None:
        """On the store's clock. With a `lifetime`, `expires` is on the producer's, which may be wrong."""
        return self.expires if self.lifetime is None else created_at + self.lifetime

    def has_expired(self, job: ClaimedJob) -> bool:
        deadline = self.expires_at(job.created_at)
        return deadline is not None and deadline <= units.now() + job.clock_skew

    def data_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What a queue was given, which travels as the one argument, or else a task's arguments."""
        return args[0] if self.max_attempts and args else {"args": args, "kwargs": kwargs}

    def encode(self) -> bytes:
        data = self._as_json()
        if len(data) > MAX_OPTIONS_BYTES:
            raise PayloadTooLarge(
                f"The headers and options take {len(data):,} bytes, over the limit of {MAX_OPTIONS_BYTES:,}. "
                "Pass large values as arguments."
            )
        return b"" if data == b"{}" else data

    def _as_json(self) -> bytes:
        if self.headers is self.properties is self.stamps is self.turns is None:  # only these may need tags
            try:
                return msgspec.json.encode(self)
            except (TypeError, UnicodeEncodeError):
                pass
        fields = msgspec.structs.asdict(self)
        given = {name: value for name, value in fields.items() if value is not None}
        return json.dumps(given, max_bytes=MAX_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> JobOptions:
        if not data:
            return NO_OPTIONS
        try:
            return msgspec.convert(json.loads(data), cls)
        except msgspec.ValidationError as error:
            raise DecodeError(f"The job's options are malformed: {error}") from error


NO_OPTIONS = JobOptions()

# For readers that change nothing, not even a header. Most jobs of a queue have the same options.
shared_options = lru_cache(128)(JobOptions.decode)

_PASSES_PAYLOAD_ON = (UniqueMode.DEBOUNCE, UniqueMode.RERUN)


def payload_context(name: str, job_id: str, options: bytes, links: Links | None) -> tuple[str | bytes, ...]:
    """What a payload's signature binds it to. One that may pass to its key's holder is bound to the key."""
    if links is not None and links.unique is not None and links.unique.mode in _PASSES_PAYLOAD_ON:
        return "unique", name, links.unique.key, options
    return "job", name, job_id, options
