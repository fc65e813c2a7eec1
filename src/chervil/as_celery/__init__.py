"""Importing this makes `celery` and its public modules resolve to Chervil's, here and in children."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from chervil.as_celery.modules import FACADES, SAME
from chervil.exceptions import ChervilError

# Holds a `celery.py` that imports this package. A spawned process is given its parent's path.
SHADOW = str(Path(__file__).with_name("shadow"))


class CeleryInternal(ChervilError, ModuleNotFoundError):
    """A part of Celery that Chervil has no counterpart for."""


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "celery":
            return None
        if fullname not in SAME and fullname not in FACADES:
            raise CeleryInternal(_lacking(fullname))
        # As packages, since Python then asks this finder about a missing name, and it can explain.
        return ModuleSpec(fullname, self, is_package=fullname != "celery.__main__")

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in SAME:  # the very module, so that patching either name reaches both
            sys.modules[name] = import_module(SAME[name])
        else:
            vars(module).update(__getattr__=lambda attribute: _attribute(name, attribute))


def _attribute(module: str, attribute: str) -> Any:
    fallback, names = FACADES[module]
    if attribute in names:
        return resolve_name(names[attribute])
    if (inner := f"{module}.{attribute}") in SAME or inner in FACADES:
        return import_module(inner)
    if fallback and (attribute in ("__all__", "__version__") or not attribute.startswith("_")):
        found = getattr(import_module(fallback), attribute, None)
        if found is not None and not isinstance(found, ModuleType):
            return found
    raise AttributeError(_lacking(f"{module}.{attribute}"))


def _lacking(name: str) -> str:
    return (
        f"{name} is an internal of Celery that Chervil does not have, and chervil.as_celery has put "
        "Chervil in Celery's place. Use the public API, or run this program on Celery itself."
    )


if "celery" in sys.modules:
    raise ImportError(
        "Celery itself is already imported, so Chervil cannot take its place. "
        "Import chervil.as_celery first, or run: python -m chervil.as_celery COMMAND"
    )
sys.meta_path.insert(0, _Finder())
sys.path.insert(0, SHADOW)
