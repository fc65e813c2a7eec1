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
    *("layout", "hashes", "limits", "paces", "logs", "map", "receipts"),
    *("jobs", "payloads", "indexes", "damage", "replies", "watchers"),
    *("lines", "unique", "workflows", "moves", "setbacks", "splices"),
)
_SCOPED = (
    "calls",
    *("repair/jobs", "repair/counts", "verbs/audit"),
    *(f"plain/{name}" for name in ("add", "lease", "complete")),
    *(f"verbs/{name}" for name in ("add", "claim", "settle", "change", "tick", "limits", "read", "moving")),
)
_CONSTANTS = (
    "FORMAT_VERSION",
    "MAX_BATCH_JOBS",
    "MAX_BATCH_BYTES",
    "PARENT_BYTES",
    "MAX_KEPT_PAYLOAD",
    "MAX_HISTORY",
    "MAX_WATCHED_PRIORITIES",
)


def _read(name: str) -> str:
    return (files("chervil.store.redis") / "lua" / f"{name}.lua").read_text()


def _join() -> str:
    constants = "".join(f"local {name} = {getattr(records, name)}\n" for name in _CONSTANTS)
    return (
        constants
        + "".join(map(_read, _SHARED))
        + "".join(f"do (function()\n{_read(name)}end)() end\n" for name in _SCOPED)
    )


_ALLOW_OOM = "'allow-oom'"
_BODY = _join()
_NAME = f"chervil_{sha256(_BODY.encode()).hexdigest()[:12]}"

# While a library loads it has no `pairs`, with which to go through the verbs itself.
FUNCTIONS = {
    verb: f"{_NAME}_{verb}" for verb in re.findall(r"^(?:function )?verbs\.(\w+)", _BODY, re.MULTILINE)
}
ADDING = ("add", "add_one", "restore")  # a full Redis refuses only these, so that workers can drain it
SOURCE = f"#!lua name={_NAME}\n{_BODY}" + "".join(
    f"register('{name}', verbs.{verb}, {{{'' if verb in ADDING else _ALLOW_OOM}}})\n"
    for verb, name in FUNCTIONS.items()
)


def as_script(verb: str) -> str:
    """One verb for EVAL, which is slower but needs nothing loaded."""
    return f"#!lua flags=allow-oom\n{_BODY}return perform(verbs.{verb}, KEYS, ARGV)"
