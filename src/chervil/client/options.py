"""The options that a call takes, and the stored form of those that travel with its job."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, TypedDict

import msgspec

from chervil.codec import json
from chervil.codec.limits import MAX_BYTES
from chervil.exceptions import DecodeError, InvalidOption, PayloadTooLarge
from chervil.store.records import ClaimedJob, JobRecord, Links, NewJob, UniqueMode
from chervil.utils import units

MAX_OPTIONS_BYTES = 128 * 2**10


class AppConnection:
    """What `app.connection()` gives. As the call option `connection` it changes nothing."""


def without_app_connection(options: Any) -> Any:
    """Celery's programs pass the app's own connection in the option that takes a transaction here."""
    if isinstance(options.get("connection"), AppConnection):
        return {option: value for option, value in options.items() if option != "connection"}
    return options


def with_positional(names: str, values: Sequence[Any], options: Any) -> Any:
    """Adds the options that a call gave by position. `names` lists them in Celery's order."""
    given = dict(zip(names.split(), values, strict=False))
    if len(given) < len(values):
        raise InvalidOption(f"Too many arguments. After args and kwargs come only: {names or 'keywords'}.")
    if twice := given.keys() & options.keys():
        raise InvalidOption(f"{min(twice)} was given both by position and by name.")
    return {name: value for name, value in given.items() if value is not None} | options


def needs_store(what: str) -> InvalidOption:
    return InvalidOption(f"{what} needs a job record, and a broker keeps none. Pass store= to the app.")


class RecordOptions(TypedDict, total=False):
    """Options of tasks and of queues' jobs that need a job record. A broker refuses them."""

    depends_on: Any
    """Up to 1,000 results, jobs or ids that must end first. Their results are kept until this job ends."""
    on_parent_failure: Literal["fail", "run"] | None
    """Whether it fails too (the default), or runs anyway, if one of `depends_on` fails."""
    group_key: str | None
    """Jobs with the same key run one at a time, in order."""
    uses: Mapping[str, int] | str | Sequence[str] | None
    """The named limits that each attempt counts against, with its costs. They add to the task's."""
    unique_key: str | None
    """While a job of this queue and name holds the key, a repeat adds nothing and returns that job."""
    unique_mode: str | None
    """How long the key is held: "until_ended" (the default), "throttle", "debounce" or "rerun"."""
    unique_for: units.Duration | None
    """The window of "throttle" or "debounce". Under "until_ended", the longest that the key is held."""
    tags: str | Iterable[str] | None
    """Labels by which the job can be found. A tag, key, id or name may have up to 800 bytes."""
    lifo: bool | None
    """Whether it goes ahead of the waiting jobs of its priority."""
    stall_timeout: units.Duration | None
    """The longest gap between a running job's heartbeats, progress, logs or chunks."""
    keep_completed_age: units.Duration | None
    """How long its result is kept; `result_expires` by default. With 0, none is kept."""
    keep_completed_count: int | None
    """How many completed jobs of its queue and name are kept, among those that have this option."""
    connection: object
    """An open SQL transaction for the job to join."""


class PublishOptions(TypedDict, total=False):
    """Celery's ways to make a publish safe. None is needed, since every send is confirmed."""

    retry: bool | None
    retry_policy: Mapping[str, Any] | None
    delivery_mode: int | str | None
    mandatory: bool | None
    confirm_timeout: float | None
    declare: Any
    producer: Any
    publisher: Any
    reply_to: str | None
    route_name: str | None
    task_type: Any


class BulkOptions(RecordOptions, PublishOptions, total=False):
    """The options of `delay_many`. None stands for an option that is not given.

    `time_limit`, `soft_time_limit`, `ignore_result`, `serializer` and `compression` override the task's.
    `exchange`, `exchange_type` and `routing_key` route it as in Celery. `shadow`, `argsrepr` and `kwargsrepr`
    are what monitors show of it. `root_id`, `parent_id` and `add_to_parent` tie it to the job that sends it.
    """

    countdown: units.Duration | None
    """How long to wait before it may start."""
    eta: datetime | str | None
    """When it may start. A naive time is in UTC for a `Celery` app, or else in the `timezone` setting."""
    expires: units.Duration | datetime | str | None
    """The duration or time after which it is cancelled instead of started. It cannot then be retried."""
    priority: int | None
    """Its place in the queue. Higher runs first, unless `priority_order` says otherwise."""
    queue: Any
    """A name, or kombu's `Queue`. It wins over the task's queue and `task_routes`."""
    exchange: Any
    exchange_type: str | None
    routing_key: str | None
    link: Any
    """One signature or several, sent with the result after a success."""
    link_error: Any
    """One signature or several, sent after a failure."""
    time_limit: units.Duration | None
    soft_time_limit: units.Duration | None
    ignore_result: bool | None
    serializer: str | None
    compression: str | None
    headers: Mapping[str, Any] | None
    """A mapping that the task reads as `request.headers`, of at most 128 KiB."""
    stamped_headers: Sequence[str] | None
    """The names of other options that are stamps, which the task reads as `request.stamps`."""
    shadow: str | None
    argsrepr: str | None
    kwargsrepr: str | None
    root_id: str | None
    parent_id: str | None
    add_to_parent: bool | None


class CallOptions(BulkOptions, total=False):
    """The options of `apply_async`, `send_task` and a signature."""

    task_id: str | None
    """The job's id. Reusing an id runs that job again, or raises `DuplicateJob` if it has not ended.

    The id of a queue's job, or of another task's dead letter, raises too. A workflow's id names its last
    step. Once reused, it names only the later workflow, so retry the earlier one's steps by their own ids.
    """
    retries: int | None
    """How many retries count as used before its first attempt."""


class AddOptions(RecordOptions, total=False):
    """The options of a queue's `add`, `add_bulk` and `add_flow`."""

    job_id: str | None
    """Its id. A repeat returns the existing job, with `is_duplicate`."""
    priority: int | None
    """Higher runs first."""
    delay: units.Duration | None
    """How long to wait before it may start."""
    ttl: units.Duration | None
    """How long after it was added it may still start an attempt."""
    timeout: units.Duration | None
    """How long an attempt may run."""
    max_attempts: int | None
    """How often it may be attempted in all; 3 by default."""
    backoff: units.Duration | None
    """The wait before the first retry; 1 s by default. It doubles up to 60 s, and half of it is random."""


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
    origin: str | None = None  # the process that sent it, for a `Celery` app
    reply_to: str | None = None
    argsrepr: str | None = None
    kwargsrepr: str | None = None
    headers: dict[str, Any] | None = None
    properties: dict[str, Any] | None = None
    prior_retries: int | None = None  # the call option `retries`, which a record's count is added to
    redelivered: bool | None = None  # handed back once it had started, as by `Reject`
    nesting: int | None = None  # how many replacements have led to it
    # Where a step stands in its workflow.
    input: str | None = None  # a `canvas.graph.Input`
    input_from: int | None = None  # how many of its first parents are only waited for
    input_at: int | None = None  # how many of its own arguments go before its input
    needs_own_failure: bool | None = None
    stands_for: str | None = None  # for the last step of a replacement: the job that was first replaced
    needs_success_of: str | None = None  # for an errback: the step before all that it guards
    chords: list[tuple[str, str | None]] | None = (
        None  # and their bodies, each with the step before its header
    )
    stops: tuple[str, ...] | None = None  # for a replaced job: the next steps that its task had cleared
    averts: tuple[str, ...] | None = None  # in a replacement: the errbacks that the replaced task dropped
    edits: str | None = None  # sealed: what earlier attempts changed in `request.chain` and the like
    is_callback: bool | None = None
    link_index: int | None = None  # its position among the callbacks or the errbacks of its step
    starts_group_body: bool | None = None  # it is in a group that is a chord's body
    added_by: str | None = None  # the job whose task put it in `request.chain` or `callbacks`
    is_unsent: bool | None = None  # an override of sending needs its input, and sees it when its parent ends
    sends_next: bool | None = None  # a step that waits for this one is unsent
    group: str | None = None
    group_index: int | None = None
    chord: str | None = None  # the step that waits for this one's group
    stamps: dict[str, Any] | None = None
    workflow_key: str | None = None  # the `group_key` that its whole workflow was given
    replaces: str | None = None  # the job whose replacement this step is part of
    first_replaced: str | None = None  # if that job is part of one too: the job whose stream they all go to
    replaced_name: str | None = None  # for a replaced job, which is stored as a built-in step: its own name
    # By queue, the group keys that are held by jobs which this step replaces, each with its stand-in.
    turns: dict[str, dict[str, str]] | None = None

    @property
    def reads_parents(self) -> bool:
        return bool(self.input or self.needs_own_failure or self.needs_success_of)

    @property
    def sibling_order(self) -> tuple[bool, int, int]:
        """Sorts the steps that follow one step as they were written, callbacks first."""
        return not self.is_callback, self.link_index or 0, self.group_index or 0

    @property
    def is_task_call(self) -> bool:
        """Whether the job calls a task, and was not added by a queue."""
        return self.max_attempts is None

    def expires_at(self, created_at: float) -> float | None:
        """On the store's clock. With a `lifetime`, `expires` is on the producer's, which may be wrong."""
        return self.expires if self.lifetime is None else created_at + self.lifetime

    def has_expired(self, job: ClaimedJob) -> bool:
        deadline = self.expires_at(job.created_at)
        return deadline is not None and deadline <= job.now()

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


def readable_options(job: ClaimedJob | JobRecord | NewJob) -> JobOptions:
    """Like `shared_options`, but a job whose options are damaged has none."""
    with suppress(DecodeError):
        return shared_options(job.options)
    return NO_OPTIONS


def name_of(job: ClaimedJob | JobRecord | NewJob) -> str:
    """The name that users see, which a job keeps when it is replaced."""
    if job.name.startswith("chervil."):
        return readable_options(job).replaced_name or job.name
    return job.name


_PASSES_PAYLOAD_ON = (UniqueMode.DEBOUNCE, UniqueMode.RERUN)


def takes_repeats(links: Links | None) -> bool:
    """Whether a repeat of the job's unique key gives it a new payload."""
    return links is not None and links.unique is not None and links.unique.mode in _PASSES_PAYLOAD_ON


def payload_context(name: str, job_id: str, options: bytes, links: Links | None) -> tuple[str | bytes, ...]:
    """What a payload's signature binds it to. One that may pass to its key's holder is bound to the key."""
    if links is not None and links.unique is not None and links.unique.mode in _PASSES_PAYLOAD_ON:
        return "unique", name, links.unique.key, options
    return "job", name, job_id, options


def context_of(job: ClaimedJob | JobRecord | NewJob) -> tuple[str | bytes, ...]:
    return payload_context(job.name, job.id, job.options, job.links)
