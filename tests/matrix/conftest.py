from contextlib import closing

import pytest

from tests.matrix.modes import MODES, Cell, running, settings_of
from tests.support.project import Project


@pytest.fixture(scope="module", params=MODES, ids=str)
def running_mode(request, tmp_path_factory):
    """A mode's cells come one after another and share its worker, in whichever process they land."""
    mode, folder = request.param, tmp_path_factory.mktemp("matrix")
    with pytest.MonkeyPatch.context() as monkeypatch, closing(Project(folder, monkeypatch)) as project:
        module = project.load("matrix", **settings_of(mode, folder, request.getfixturevalue))
        with module.observe(is_own_process=False), running(mode, project, module) as sandbox:
            yield mode, project, module, sandbox


@pytest.fixture
def cell(running_mode, row):
    mode, project, module, sandbox = running_mode
    (project.folder / "ledger").write_text("")
    logged = [len(worker.log) for worker in project.workers]
    cell = Cell(mode, row.flavour, project, module, sandbox)
    yield cell
    cell.open_gate()  # so that a failed cell leaves no job in the way of the next
    for worker, start in zip(project.workers, logged, strict=True):
        print(worker.log[start:])  # pytest shows it after a failure
