"""Chervil's pytest plugin. It stands outside the package, so a suite that does not use it imports none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from chervil import Chervil
    from chervil.contrib.testing import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("chervil_app", "The app for the chervil_sandbox fixture, as -A names it.")


@pytest.fixture
def chervil_app(pytestconfig: pytest.Config) -> Chervil:
    """The app that the `chervil_app` option names, or else the current one. Override it for a factory's."""
    from chervil.app.current import get_current_app
    from chervil.app.loader import load_app

    name = pytestconfig.getini("chervil_app")
    return load_app(name) if name else get_current_app()


@pytest.fixture
def chervil_sandbox(chervil_app: Chervil) -> Iterator[Sandbox]:
    """Keeps the app's jobs in memory, to be looked at and run, under a clock that can be moved."""
    from chervil.contrib.testing import Sandbox

    with Sandbox(chervil_app) as sandbox:
        yield sandbox
