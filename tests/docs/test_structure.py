"""The source keeps the shape that the architecture page describes."""

import subprocess
import sys
import tomllib

import grimp
import pytest

from tests.support.project import ROOT


@pytest.fixture(scope="module")
def graph():
    """Has the imports inside functions too."""
    return grimp.build_graph("chervil", exclude_type_checking_imports=True, cache_dir=None)


def test_no_import_circle_has_more_than_eight_modules(graph):
    for module in graph.modules:
        circle = {module} | graph.find_upstream_modules(module) & graph.find_downstream_modules(module)
        assert len(circle) <= 8, sorted(circle)


def test_there_are_at_most_fourteen_packages():
    assert 0 < len(list(ROOT.glob("src/chervil/*/__init__.py"))) <= 14


def test_the_layers_cover_every_package_and_module(graph):
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [contract] = [each for each in contracts if each["type"] == "layers"]
    layered = {f"chervil.{name}" for layer in contract["layers"] for name in layer.split()[::2]}
    assert contract["exhaustive"]
    assert layered == graph.find_children("chervil")


def test_importing_chervil_loads_no_worker_and_no_extra():
    program = "import sys, chervil.contrib.django.fixup; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    slow = {
        "chervil.worker",
        "chervil.queues",
        "chervil.admin",
        "asyncio",
        "django",
        "pydantic",
        "redis",
        "psycopg",
    }
    assert slow & set(loaded.split()) == set()
