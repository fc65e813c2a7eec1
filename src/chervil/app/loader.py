"""Finds an app by the name given to `-A`, and the modules that define its tasks."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from chervil.exceptions import ImproperlyConfigured

if TYPE_CHECKING:
    from chervil.app import Chervil


CONFIG_VARIABLE = "CELERY_CONFIG_MODULE"


def load_app(name: str) -> Chervil:
    """Takes `module`, `module:attribute`, `module.attribute`, or a package with a `celery` module."""
    from chervil.app import Chervil

    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    path, _, attribute = name.removesuffix(".py").replace("/", ".").partition(":")
    if not attribute and "." in path and not _exists(path):
        path, _, attribute = path.rpartition(".")
    if not path or not _exists(path):
        raise ImproperlyConfigured(
            f"There is no module {path!r} in {os.getcwd()} or on the Python path. "
            "Run from the folder that holds it, or fix the name after -A."
        )
    module = import_module(path)
    for candidate in _candidates(module, attribute):
        if isinstance(candidate, Chervil):
            return candidate
    wanted = f"{name!r} is not a Chervil app" if attribute else f"The module {path!r} has no Chervil app"
    raise ImproperlyConfigured(f"{wanted}. Make one with Chervil(...), and name it as -A module:attribute.")


def configured_app_name() -> str | None:
    """With no `-A`, Celery makes an app of a module of settings."""
    return (
        "chervil.app.from_config"
        if os.environ.get(CONFIG_VARIABLE) or os.path.exists("celeryconfig.py")
        else None
    )


def module_of(app: Chervil) -> str:
    """A name by which `load_app` finds `app`. One made by a factory is not in the module that made it."""
    for name in [app.module, *(task.__module__ for task in app.tasks.values()), *list(sys.modules)]:
        if any(value is app for value in list(getattr(sys.modules.get(name), "__dict__", {}).values())):
            return name
    return app.module


def import_related(packages: Iterable[str], related_name: str | None) -> None:
    for package in packages:
        import_module(package)
        if related_name and _exists(f"{package}.{related_name}"):
            import_module(f"{package}.{related_name}")


def _candidates(module: ModuleType, attribute: str) -> Iterable[object]:
    if attribute:
        yield getattr(module, attribute, None)
        return
    yield from (getattr(module, usual, None) for usual in ("app", "celery"))
    yield from list(vars(module).values())
    for usual in ("celery", "chervil"):
        if _exists(f"{module.__name__}.{usual}"):
            yield from _candidates(import_module(f"{module.__name__}.{usual}"), "")


def _exists(path: str) -> bool:
    """Imports the module's packages, but not the module. A mistake inside one is not taken for absence."""
    if path in sys.modules:
        return True
    package = path.rpartition(".")[0]
    if package and not (_exists(package) and hasattr(import_module(package), "__path__")):
        return False
    return find_spec(path) is not None
