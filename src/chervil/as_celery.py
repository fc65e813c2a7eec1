"""Importing this makes `celery` and its public modules resolve to Chervil's, here and in children."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from chervil.exceptions import ChervilError

SAME = {
    **{
        f"celery.{name}": f"chervil.{name}"
        for name in (
            *("canvas", "exceptions", "result", "schedules", "signals", "states", "utils.log"),
            *("contrib.django.task", "contrib.pytest"),
        )
    },
    "celery.beat": "chervil.beat.celery_scheduler",
}


class Facade(NamedTuple):
    fallback: str | None = None  # the module of ours that has its names
    names: dict[str, str] = {}  # noqa: RUF012


_EXTRAS = "chervil.contrib.celery_helpers"
_CURRENT = {name: f"chervil:{name}" for name in ("current_app", "current_task")}
_APP = {"Celery": "chervil:Celery"}
_DEFAULT_APP = {"app_or_default": f"{_EXTRAS}:app_or_default"}

FACADES = {
    "celery": Facade(
        "chervil",
        {
            "VERSION": f"{_EXTRAS}:VERSION",
            "version_info": f"{_EXTRAS}:VERSION",
            "__version__": f"{_EXTRAS}:VERSION_TEXT",
            "maybe_signature": "chervil.canvas:maybe_signature",
            "registry": f"{_EXTRAS}:registry",
            "uuid": "chervil.utils:uuid",
        },
    ),
    "celery.__main__": Facade(names={"main": "chervil.admin.cli:main"}),
    "celery._state": Facade(
        "chervil.app.current",
        _CURRENT | _DEFAULT_APP | {"get_current_task": "chervil.app.current:_get_current_task"},
    ),
    "celery.app": Facade(names=_APP | _DEFAULT_APP | {"shared_task": "chervil:shared_task"}),
    "celery.app.base": Facade(names=_APP),
    "celery.app.control": Facade("chervil.app.control"),
    "celery.app.log": Facade(names={"TaskFormatter": "chervil.utils.log:TaskFormatter"}),
    "celery.app.registry": Facade(names={"TaskRegistry": "chervil.app.registry:TaskRegistry"}),
    "celery.app.task": Facade(names={"Task": "chervil:Task", "Context": "chervil.app.request:Context"}),
    "celery.contrib": Facade(),
    "celery.contrib.django": Facade(),
    "celery.contrib.testing": Facade(),
    "celery.contrib.testing.worker": Facade(names={"start_worker": "chervil.contrib.testing:start_worker"}),
    "celery.local": Facade(names={"Proxy": "chervil.app.current:Proxy"}),
    "celery.utils": Facade("chervil.utils", {"get_full_cls_name": f"{_EXTRAS}:get_full_cls_name"}),
    "celery.utils.dispatch": Facade(names={"Signal": "chervil.signals:Signal"}),
    "celery.utils.time": Facade(
        names={name: f"{_EXTRAS}:{name}" for name in ("maybe_make_aware", "maybe_timedelta")}
    ),
    "celery.worker": Facade(),
    "celery.worker.request": Facade(names={"Request": "chervil.app.request:Request"}),
}


# Holds a `celery.py` that imports this package. A spawned process is given its parent's path.
SHADOW = str(Path(__file__).with_name("contrib") / "celery_shadow")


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


def _run(command: list[str]) -> None:
    """`python -m chervil.as_celery gunicorn proj.wsgi` runs any command with Chervil in Celery's place."""
    if not command:
        sys.exit("Name a command, as in: python -m chervil.as_celery python manage.py runserver")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SHADOW, os.environ.get("PYTHONPATH")]))
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    _run(sys.argv[1:])
if "celery" in sys.modules:
    raise ImportError(
        "Celery itself is already imported, so Chervil cannot take its place. "
        "Import chervil.as_celery first, or run: python -m chervil.as_celery COMMAND"
    )
sys.meta_path.insert(0, _Finder())
sys.path.insert(0, SHADOW)
