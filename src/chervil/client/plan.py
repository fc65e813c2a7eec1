"""Plans: a call's checked options, as all of a job but its id and arguments. Like calls share one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from difflib import get_close_matches
from typing import Any, Generic, Self, TypeVar
from uuid import uuid4

from msgspec import Struct
from msgspec.structs import replace
from uuid_utils import uuid7

from chervil.client import publish_signals
from chervil.client.limits import use_tags
from chervil.client.options import CallOptions, JobOptions, PublishOptions, payload_context, shared_options
from chervil.client.routes import queue_for
from chervil.client.settings import Settings
from chervil.codec import Codec
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.signals import after_task_publish, before_task_publish
from chervil.store.records import (
    FOREVER,
    MAX_BATCH_JOBS,
    MAX_PRIORITY,
    USES,
    Edge,
    Links,
    NewJob,
    Unique,
    UniqueMode,
    When,
)
from chervil.telemetry import hooks
from chervil.utils import units
from chervil.utils.redaction import brief, quoted

LINK_OPTIONS = frozenset(
    {
        "depends_on",
        "on_parent_failure",
        "group_key",
        "unique_key",
        "unique_mode",
        "unique_for",
        "tags",
        "uses",
    }
)
MAX_TAGS = 32

_WHEN = {"fail": When.SUCCESS, "run": When.ALWAYS}
_MODES = {mode.name.lower(): mode for mode in UniqueMode}

UNNEEDED_OPTIONS = PublishOptions.__optional_keys__
CALL_OPTIONS = CallOptions.__optional_keys__ - {"link", "link_error"}  # callbacks make a workflow
# With these Celery's own canvas and result classes drive a call. Ignoring one would lose work.
_REFUSED_OPTIONS = (
    "chain",
    "chord",
    "router",
    "result_cls",
    "group_index",
    "replaced_task_nesting",
)
# These differ from call to call, so they are applied to a shared plan afterwards.
_TIMING_OPTIONS = frozenset({"countdown", "eta", "expires"})
KEY_OPTIONS = frozenset({"unique_key", "group_key"})
_SHAREABLE = (str, int, float, bool, timedelta)  # types whose values cannot change
_MOST_PLANS = 4_096

Job = TypeVar("Job", covariant=True)
AnyPlan = TypeVar("AnyPlan", bound="BasePlan[Any]")


class BasePlan(Struct, Generic[Job], kw_only=True):
    """What the plans for a store and for a broker have in common."""

    name: str
    queue: str
    options: bytes  # encoded `JobOptions`
    keep: float  # for how long the result is kept; 0 if it is ignored
    serializer: str
    compression: str | None

    def job(self, codec: Codec, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
        if before_task_publish.receivers or after_task_publish.receivers:
            return publish_signals.announced_job(self, codec, job_id, args, kwargs)
        return self.build(codec, job_id, args, kwargs)

    @property
    def bulk_builder(self) -> Callable[[Codec, str, Sequence[Any], Mapping[str, Any]], Job]:
        """`job`, for a loop: it looks for receivers only once."""
        return self.job if before_task_publish.receivers or after_task_publish.receivers else self.build

    def build(self, codec: Codec, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
        """As `job`, with no signal sent."""
        raise NotImplementedError

    def with_options(self, options: JobOptions) -> Self:
        return replace(self, options=options.encode())

    def with_timing(self, conf: Settings, timing: Mapping[str, Any]) -> Self:
        """With a call's `countdown`, `eta` and `expires`."""
        options = shared_options(self.options)
        if (expires := timing.get("expires")) is not None:
            options = replace(options, expires=_expiry(conf, expires), lifetime=_lifetime(expires))
        if "countdown" in timing or "eta" in timing:
            _delay(timing)  # which refuses the two together
            options = replace(options, eta=_eta(conf, timing))
        return self.with_options(options)

    def with_keys(self, options: Mapping[str, Any]) -> Self:
        """With a call's `unique_key` and `group_key`. Only a store's plans can have them."""
        return self


class Plan(BasePlan[NewJob], kw_only=True):
    """A plan for job records."""

    priority: int
    keep_dead: float
    delay: float
    eta: float | None
    lifo: bool
    links: Links | None

    def build(self, codec: Codec, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NewJob:
        options = self.options if hooks.stamp is None else hooks.stamp(self, job_id)
        context = payload_context(self.name, job_id, options, self.links)
        payload = codec.seal((args, kwargs), context, self.serializer, self.compression)
        return NewJob(
            job_id,
            self.queue,
            self.name,
            payload,
            options,
            self.priority,
            self.keep,
            self.keep_dead,
            self.delay,
            self.eta,
            self.lifo,
            True,
            self.links,
        )

    def with_timing(self, conf: Settings, timing: Mapping[str, Any]) -> Self:
        plan = super().with_timing(conf, timing)
        if "countdown" in timing or "eta" in timing:
            plan.delay, plan.eta = _delay(timing), _eta(conf, timing) if "eta" in timing else None
        return plan

    def with_keys(self, options: Mapping[str, Any]) -> Self:
        if (links := self.links) is None:
            return self
        key, unique = links.group_key, links.unique
        if (given := options.get("group_key")) is not None:
            key = units.name("group_key", given)
        if unique and (given := options.get("unique_key")) is not None:
            unique = Unique(units.name("unique_key", given), unique.mode, unique.window)
        return replace(self, links=Links(links.parents, links.workflow, key, unique, links.tags))


class PlanCache:
    """Making a plan costs several times the rest of a call, so calls that are alike share one."""

    def __init__(self, conf: Settings) -> None:
        self._conf = conf
        self._plans: dict[Hashable, Any] = {}

    def get(
        self, owner: Hashable, options: Mapping[str, Any], make: Callable[[Mapping[str, Any]], AnyPlan]
    ) -> AnyPlan:
        """`owner` stands for all that `make` reads, other than the settings and the options it is given."""
        if not options:
            key: Hashable = owner, self._conf.revision
            return self._plans.get(key) or self._keep(key, make(options))
        parts: list[object] = [owner, self._conf.revision]
        common, timing, has_keys = {}, {}, False
        for option, value in options.items():
            if value is None or option == "task_id":
                continue
            if option in _TIMING_OPTIONS:
                timing[option] = value
                continue
            if option in KEY_OPTIONS or option == "connection":  # a plan needs to know only that it is given
                value, has_keys = "-", True
            elif type(value) not in _SHAREABLE:
                return make(options)
            common[option] = value
            parts += option, type(value), value
        key = tuple(parts)
        plan: AnyPlan = self._plans.get(key) or self._keep(key, make(common))
        plan = plan.with_keys(options) if has_keys else plan
        return plan.with_timing(self._conf, timing) if timing else plan

    def _keep(self, key: Hashable, plan: AnyPlan) -> AnyPlan:
        options = shared_options(plan.options)
        # A task or a route may have set a time that counts from now. An unknown option warns on each call.
        if options.eta is None and options.lifetime is None and not options.properties:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan


def new_id() -> str:
    """Ids rise with time, which keeps the stores' indexes compact."""
    return str(uuid7())


def random_id() -> str:
    """An id as Celery makes it. Programs validate these, cut them short, and trust that none is guessed."""
    return str(uuid4())


def id_maker(conf: Settings) -> Callable[[], str]:
    """What makes the ids of an app's jobs and groups."""
    return random_id if conf.is_celery else new_id


def make_plan(conf: Settings, name: str, options: Mapping[str, Any]) -> Plan:
    """`options` is what the call, its route and its task have said; settings fill in the rest."""
    get = options.get
    delay = _delay(options)
    job_options = read_job_options(conf, options)
    ignore_result = get("ignore_result", conf.task_ignore_result) or not keeps_results(conf)
    priority = get("priority", conf.task_default_priority)
    return Plan(
        name=units.name("A task's name", name),
        queue=units.name("queue", queue_for(conf, options)),
        options=job_options.encode(),
        priority=0 if priority is None else store_priority(conf, priority),
        keep=_keep(conf, options, ignore_result),
        keep_dead=retention(conf, "dead_letter_expires"),
        delay=delay,
        eta=job_options.eta if "eta" in options else None,
        lifo=bool(get("lifo")),
        links=read_links(options),
        serializer=get("serializer", conf.task_serializer),
        compression=get("compression", conf.task_compression),
    )


def read_job_options(conf: Settings, options: Mapping[str, Any]) -> JobOptions:
    get = options.get
    headers, priority = get("headers"), get("priority")
    if headers is not None and not (
        isinstance(headers, Mapping) and all(isinstance(k, str) for k in headers)
    ):
        raise InvalidOption(f"headers takes a mapping with text keys, not {quoted(headers)}.")
    stamps = {name: get(name) for name in _names(options, "stamped_headers", MAX_BATCH_JOBS)}
    return JobOptions(
        eta=_eta(conf, options),
        expires=_expiry(conf, get("expires")),
        lifetime=_lifetime(get("expires")),
        priority=None
        if priority is None
        else units.whole_number("priority", priority, -MAX_PRIORITY, MAX_PRIORITY),
        time_limit=units.time_limit("time_limit", get("time_limit")),
        soft_time_limit=units.time_limit("soft_time_limit", get("soft_time_limit")),
        stall_timeout=units.time_limit("stall_timeout", get("stall_timeout")),
        keep_completed_count=_count_or_none(options, "keep_completed_count"),
        ignore_result=bool(options["ignore_result"]) if "ignore_result" in options else None,
        prior_retries=_count_or_none(options, "retries") or None,
        root_id=_name_or_none(options, "root_id"),
        parent_id=_name_or_none(options, "parent_id"),
        shadow=_name_or_none(options, "shadow"),
        argsrepr=brief(options["argsrepr"], length=None) if "argsrepr" in options else None,
        kwargsrepr=brief(options["kwargsrepr"], length=None) if "kwargsrepr" in options else None,
        headers=dict(headers) if headers else None,
        stamps=stamps or None,
        properties=_unknown_options(conf, {key: options[key] for key in options if key not in stamps}),
    )


def read_links(options: Mapping[str, Any]) -> Links | None:
    if LINK_OPTIONS.isdisjoint(options):
        return None
    when = read_when(options)
    tags = _names(options, "tags", MAX_TAGS)
    if any(tag.startswith(USES) for tag in tags):
        raise InvalidOption(f"Tags that start with {USES!r} are reserved. Use the option uses.")
    links = Links(
        parents=tuple(Edge(parent, when) for parent in _names(options, "depends_on", MAX_BATCH_JOBS)),
        group_key=units.name("group_key", options["group_key"]) if "group_key" in options else None,
        unique=_unique(options),
        tags=tags + use_tags(options["uses"]) if "uses" in options else tags,
    )
    return None if links == Links() else links


def read_when(options: Mapping[str, Any]) -> When:
    return _WHEN[_choice(options, "on_parent_failure", _WHEN)]


def _unique(options: Mapping[str, Any]) -> Unique | None:
    if "unique_key" not in options:
        if "unique_mode" in options or "unique_for" in options:
            raise InvalidOption("unique_mode and unique_for need a unique_key.")
        return None
    mode = _MODES[_choice(options, "unique_mode", _MODES)]
    window = units.time_limit("unique_for", options.get("unique_for"))
    if window is None and mode in (UniqueMode.THROTTLE, UniqueMode.DEBOUNCE):
        raise InvalidOption(f"unique_mode={mode.name.lower()!r} needs a window. Give unique_for.")
    if window is not None and mode is UniqueMode.RERUN:
        raise InvalidOption("unique_mode='rerun' has no window. Leave unique_for out.")
    return Unique(units.name("unique_key", options["unique_key"]), mode, window)


def _choice(options: Mapping[str, Any], option: str, choices: Mapping[str, object]) -> str:
    """The first choice is the default."""
    value = options.get(option, next(iter(choices)))
    if not isinstance(value, str) or value not in choices:
        raise InvalidOption(f"{option} takes one of {', '.join(map(repr, choices))}, not {quoted(value)}.")
    return value


def _names(options: Mapping[str, Any], option: str, most: int) -> tuple[str, ...]:
    """Takes one item or several; a result or a job stands for its id, and a group's for its members'."""
    value = options.get(option, ())
    given = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    items = (item for each in given for item in _members(each))
    names = tuple(dict.fromkeys(units.name(option, getattr(item, "id", item)) for item in items))
    if len(names) > most:
        raise InvalidOption(f"{option} takes at most {most:,} items, not {len(names):,}.")
    return names


def _members(item: object) -> list[object]:
    members = getattr(item, "results", None)
    return [item] if members is None else [leaf for member in members for leaf in _members(member)]


def keeps_results(conf: Settings) -> bool:
    return not conf.result_needs_backend or bool(conf.result_backend)


def brokers_priority_order(conf: Settings) -> str:
    is_redis = str(conf.broker_url).startswith(("redis", "valkey", "sentinel"))
    return "lower_first" if is_redis else "higher_first"


def store_priority(conf: Settings, priority: object) -> int:
    """A store runs higher numbers first; Celery on Redis runs lower ones first."""
    number = units.whole_number("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
    order = conf.priority_order
    if order is None and (conf.broker_url or conf.task_always_eager):  # an eager call waits in no queue
        order = brokers_priority_order(conf)
    if order not in ("higher_first", "lower_first"):
        raise ImproperlyConfigured(
            "Celery's brokers differ in which priority runs first. "
            f"Set priority_order to 'higher_first' or 'lower_first'; it is {quoted(order)}."
        )
    return number if order == "higher_first" else -number


def _keep(conf: Settings, options: Mapping[str, Any], ignore_result: bool) -> float:
    if "keep_completed_age" in options:
        return units.time_limit("keep_completed_age", options["keep_completed_age"]) or 0.0
    return 0.0 if ignore_result else retention(conf, "result_expires")


def _count_or_none(options: Mapping[str, Any], option: str) -> int | None:
    return units.whole_number(option, options[option], 0) if option in options else None


def retention(conf: Settings, setting: str) -> float:
    """For how many seconds records are kept, by this setting. None and 0 mean for ever."""
    return units.time_limit(setting, conf[setting]) or FOREVER


def _name_or_none(options: Mapping[str, Any], option: str) -> str | None:
    return units.name(option, options[option]) if option in options else None


def _delay(options: Mapping[str, Any]) -> float:
    if (countdown := options.get("countdown")) is None:
        return 0.0
    if options.get("eta") is not None:
        raise InvalidOption("Give countdown or eta, not both.")
    return units.delay("countdown", countdown)


def _eta(conf: Settings, options: Mapping[str, Any]) -> float | None:
    if "eta" in options:
        return units.timestamp("eta", options["eta"], conf.naive_zone)
    return units.now() + delay if (delay := _delay(options)) else None


def _expiry(conf: Settings, expires: object) -> float | None:
    if (lifetime := _lifetime(expires)) is not None:
        return units.now() + lifetime
    return None if expires is None else units.timestamp("expires", expires, conf.naive_zone)


def _lifetime(expires: object) -> float | None:
    if expires is None or isinstance(expires, datetime | str):
        return None
    return min(units.seconds("expires", expires), FOREVER)


def _unknown_options(conf: Settings, options: Mapping[str, Any]) -> dict[str, Any] | None:
    if "group_id" in options:
        raise InvalidOption("group_id belongs to workflows. To run jobs of one key in order, use group_key.")
    unknown = {option: value for option, value in options.items() if option not in CALL_OPTIONS}
    for option in _REFUSED_OPTIONS:
        if unknown.pop(option, None):
            raise InvalidOption(f"The call option {option!r} cannot be honoured. Leave it out.")
    for option in unknown:
        nearest = get_close_matches(option, CALL_OPTIONS, n=1, cutoff=0)[0]
        problem = f"There is no call option {option!r}; the nearest is {quoted(nearest)}."
        if conf.unknown_call_options == "raise":
            raise InvalidOption(problem)
        # Python shows a warning from one place once for each text.
        warnings.warn(f"{problem} It is passed on in request.properties.", stacklevel=1)
    return unknown or None
