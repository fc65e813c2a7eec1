"""The helpers that programs import from `celery.utils`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pkgutil import resolve_name
from typing import TypeVar

from uuid_utils import uuid4

T = TypeVar("T")

__all__ = [
    "cached_property",
    "chunks",
    "gen_unique_id",
    "get_cls_by_name",
    "nodename",
    "nodesplit",
    "uuid",
    "worker_direct",
]

get_cls_by_name = resolve_name


def uuid() -> str:
    """A new random id, as text."""
    return str(uuid4())


gen_unique_id = uuid


def chunks(items: Iterable[T], n: int) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(islice(rest, n)):
        yield chunk


def nodename(name: str, hostname: str) -> str:
    return f"{name}@{hostname}"


def worker_direct(hostname: str) -> str:
    """The queue that only this worker serves, under the setting of the same name."""
    return f"{hostname}.dq2"


def nodesplit(node: str) -> tuple[str | None, str]:
    name, is_named, host = node.partition("@")
    return (name, host) if is_named else (None, node)
