"""Checks a call's options, and turns them into all of a job record but its id and arguments."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from difflib import get_close_matches
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from uuid_utils import uuid7

from chervil.client import publish_signals
from chervil.client.options import JobOptions, payload_context, shared_options
from chervil.client.routes import queue_for
from chervil.client.settings import Settings
from chervil.codec import Codec
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.signals import after_task_publish, before_task_publish
from chervil.store.records import (
    FOREVER,
    MAX_BATCH_JOBS,
    MAX_PRIORITY,
    Edge,
    Links,
    NewJob,
    Unique,
    UniqueMode,
    When,
)
from chervil.telemetry import hooks
from chervil.utils import units

LINK_OPTIONS = frozenset(
    {"depends_on", "on_parent_failure", "group_key", "unique_key", "unique_mode", "unique_for", "tags"}
)
MAX_TAGS = 32

_WHEN = {"fail": When.SUCCESS, "run": When.ALWAYS}
_MODES = {mode.name.lower(): mode for mode in UniqueMode}


def read_links(options: Mapping[str, Any]) -> Links | None:
    if LINK_OPTIONS.isdisjoint(options):
        return None
    when = read_when(options)
    links = Links(
        parents=tuple(Edge(parent, when) for parent in _names(options, "depends_on", MAX_BATCH_JOBS)),
        group_key=units.name("group_key", options["group_key"]) if "group_key" in options else None,
        unique=_unique(options),
        tags=_names(options, "tags", MAX_TAGS),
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
        raise InvalidOption(f"{option} takes one of {', '.join(map(repr, choices))}, not {value!r}.")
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


# Celery's ways to make a publish safe. An add is always durable, confirmed, and tried until store_timeout.
UNNEEDED_OPTIONS = frozenset(
    {"retry", "retry_policy", "delivery_mode", "mandatory", "confirm_timeout", "declare"}
    | {"producer", "publisher", "reply_to", "route_name", "task_type"}
)
CALL_OPTIONS = LINK_OPTIONS | {
    *("countdown", "eta", "expires", "priority", "queue", "lifo", "headers", "shadow"),
    *("time_limit", "soft_time_limit", "ignore_result", "serializer", "compression"),
    *("stall_timeout", "keep_completed_age", "keep_completed_count"),
    *("task_id", "root_id", "parent_id", "connection"),
    *("exchange", "exchange_type", "routing_key", "argsrepr", "kwargsrepr", "add_to_parent"),
    *UNNEEDED_OPTIONS,
}
# With these Celery's own canvas and result classes drive a call. Ignoring one would lose work.
_REFUSED_OPTIONS = ("chain", "chord", "retries", "router", "result_cls")
# The types of values that cannot change, so that calls with equal ones may share a plan.
SHAREABLE = (str, int, float, bool, timedelta)
TIMING_OPTIONS = frozenset({"countdown", "eta", "expires"})


class Plan(Struct, kw_only=True):
    name: str
    queue: str
    options: bytes
    priority: int
    keep: float
    keep_dead: float
    delay: float
    eta: float | None
    lifo: bool
    links: Links | None
    serializer: str
    compression: str | None

    @property
    def ignores_result(self) -> bool:
        return self.keep == 0

    def job(
        self, codec: Codec, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any], quietly: bool = False
    ) -> NewJob:
        if (before_task_publish.receivers or after_task_publish.receivers) and not quietly:
            return publish_signals.announced_job(self, codec, job_id, args, kwargs)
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


def new_id() -> str:
    """Ids rise with time, which keeps the stores' indexes compact."""
    return str(uuid7())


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
        keep_dead=_retention("dead_letter_expires", conf.dead_letter_expires),
        delay=delay,
        eta=job_options.eta if "eta" in options else None,
        lifo=bool(get("lifo")),
        links=read_links(options),
        serializer=get("serializer", conf.task_serializer),
        compression=get("compression", conf.task_compression),
    )


def with_timing(conf: Settings, plan: Plan, timing: Mapping[str, Any]) -> Plan:
    """A plan that calls share, with the `TIMING_OPTIONS` of one of them."""
    options = shared_options(plan.options)
    delay, eta = plan.delay, plan.eta
    if "expires" in timing:
        options = replace(
            options, expires=_expiry(conf, timing["expires"]), lifetime=_lifetime(timing["expires"])
        )
    if "countdown" in timing or "eta" in timing:
        delay, options = _delay(timing), replace(options, eta=_eta(conf, timing))
        eta = options.eta if "eta" in timing else None
    return replace(plan, options=options.encode(), delay=delay, eta=eta)


def read_job_options(conf: Settings, options: Mapping[str, Any]) -> JobOptions:
    get = options.get
    headers = get("headers")
    if headers is not None and not (
        isinstance(headers, Mapping) and all(isinstance(k, str) for k in headers)
    ):
        raise InvalidOption(f"headers takes a mapping with text keys, not {headers!r:.80}.")
    return JobOptions(
        eta=_eta(conf, options),
        expires=_expiry(conf, get("expires")),
        lifetime=_lifetime(get("expires")),
        priority=get("priority"),
        time_limit=units.time_limit("time_limit", get("time_limit")),
        soft_time_limit=units.time_limit("soft_time_limit", get("soft_time_limit")),
        stall_timeout=units.time_limit("stall_timeout", get("stall_timeout")),
        keep_completed_count=_count_or_none(options, "keep_completed_count"),
        ignore_result=bool(options["ignore_result"]) if "ignore_result" in options else None,
        root_id=_name_or_none(options, "root_id"),
        parent_id=_name_or_none(options, "parent_id"),
        shadow=_name_or_none(options, "shadow"),
        argsrepr=str(options["argsrepr"]) if "argsrepr" in options else None,
        kwargsrepr=str(options["kwargsrepr"]) if "kwargsrepr" in options else None,
        headers=dict(headers) if headers else None,
        properties=_unknown_options(conf, options),
    )


def keeps_results(conf: Settings) -> bool:
    return not conf.result_needs_backend or bool(conf.result_backend)


def store_priority(conf: Settings, priority: object) -> int:
    """A store runs higher numbers first; Celery on Redis runs lower ones first."""
    number = units.whole_number("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
    order = conf.priority_order
    if order is None and conf.broker_url:
        order = "lower_first" if str(conf.broker_url).startswith(("redis", "sentinel")) else "higher_first"
    if order not in ("higher_first", "lower_first"):
        raise ImproperlyConfigured(
            "Celery's brokers differ in which priority runs first. "
            f"Set priority_order to 'higher_first' or 'lower_first'; it is {order!r}."
        )
    return number if order == "higher_first" else -number


def _keep(conf: Settings, options: Mapping[str, Any], ignore_result: bool) -> float:
    if "keep_completed_age" in options:
        return units.time_limit("keep_completed_age", options["keep_completed_age"]) or 0.0
    return 0.0 if ignore_result else _retention("result_expires", conf.result_expires)


def _count_or_none(options: Mapping[str, Any], option: str) -> int | None:
    return units.whole_number(option, options[option], 0) if option in options else None


def _retention(setting: str, value: object) -> float:
    return units.time_limit(setting, value) or FOREVER


def _name_or_none(options: Mapping[str, Any], option: str) -> str | None:
    return units.name(option, options[option]) if option in options else None


def _delay(options: Mapping[str, Any]) -> float:
    if (countdown := options.get("countdown")) is None:
        return 0.0
    if options.get("eta") is not None:
        raise InvalidOption("Give countdown or eta, not both.")
    return min(max(units.seconds("countdown", countdown), 0.0), FOREVER)


def _eta(conf: Settings, options: Mapping[str, Any]) -> float | None:
    if "eta" in options:
        return units.timestamp("eta", options["eta"], conf.zone)
    return units.now() + delay if (delay := _delay(options)) else None


def _expiry(conf: Settings, expires: object) -> float | None:
    if (lifetime := _lifetime(expires)) is not None:
        return units.now() + lifetime
    return None if expires is None else units.timestamp("expires", expires, conf.zone)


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
        problem = f"There is no call option {option!r}; the nearest is {nearest!r}."
        if conf.unknown_call_options == "raise":
            raise InvalidOption(problem)
        # Python shows a warning from one place once for each text.
        warnings.warn(f"{problem} It is passed on in request.properties.", stacklevel=1)
    return unknown or None
