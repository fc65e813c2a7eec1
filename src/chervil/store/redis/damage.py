"""Saying what a store has lost. lua/damage.lua finds it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

log = logging.getLogger("chervil")

_WORDS = {
    "job": "Jobs that are lost, and will not run",
    "result": "Results and dead letters that are lost",
    "input": "Jobs whose arguments are lost, and which are now dead letters",
    "index": "Jobs that were put back in an index",
    "queue": "Queues that were listed again",
    "line": "Jobs that were put back in their line",
    "count": "Lines that were counted again",
    "edge": "Jobs whose parents' endings were applied again",
    "key": "Jobs that took their unique key again",
    "holder": "Lost jobs whose unique key was freed",
    "workflow": "Workflows that were counted again",
    "header": "Keys that were rebuilt",
}


def report(location: str, kinds: Sequence[Sequence[Any]]) -> None:
    """Each of `kinds` is its name, how many there were, and the names of the first few."""
    for kind, count, *names in kinds:
        named = b", ".join(names).decode(errors="replace") + (", …" if count > len(names) else "")
        log.error(
            "Keys were evicted or deleted in Redis at %s. %s: %d (%s)",
            *(location, _WORDS[kind.decode()], count, named),
        )
