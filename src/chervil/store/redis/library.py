"""The Lua files, joined into one library of Redis functions.

Unlike a script, a library is not run again from the top on each call. It is named after its source, so
that the versions in a rolling deploy do not replace each other.
"""

from __future__ import annotations

import re
from hashlib import sha256
from importlib.resources import files

from chervil.store import records

_SHARED = (
    "layout",
    "limits",
    "logs",
    "jobs",
    "lines",
    "unique",
    "workflows",
    "moves",
    "setbacks",
    "map",
    "plain",
    "calls",
)
_VERBS = ("add", "claim", "settle", "change", "tick", "limits", "read")
_CONSTANTS = ("FORMAT_VERSION", "MAX_BATCH_JOBS", "MAX_BATCH_BYTES", "MAX_KEPT_PAYLOAD", "MAX_HISTORY")


def _read(name: str) -> str:
    return (files("chervil.store.redis") / "lua" / f"{name}.lua").read_text()


def _join() -> str:
    constants = "".join(f"local {name} = {getattr(records, name)}\n" for name in _CONSTANTS)
    verbs = "".join(f"do\n{_read(f'verbs/{name}')}end\n" for name in _VERBS)
    # While a library loads it has no `pairs`, with which to register the verbs itself.
    names = re.findall(r"^(?:function )?verbs\.(\w+)", verbs, re.MULTILINE)
    return (
        constants + "".join(map(_read, _SHARED)) + verbs + "".join(f"register('{name}')\n" for name in names)
    )


_BODY = _join()
NAME = f"chervil_{sha256(_BODY.encode()).hexdigest()[:12]}"
SOURCE = f"#!lua name={NAME}\nlocal LIBRARY = '{NAME}'\n{_BODY}"
