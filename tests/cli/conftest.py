import json

import pytest
from click.testing import CliRunner

from chervil.admin.cli import main


@pytest.fixture
def chervil(monkeypatch):
    """Runs a command in this process, and checks its exit status. With --json, gives what it printed."""
    for variable in ("CHERVIL_STORE_URL", "CHERVIL_APP"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments, status=0, **more):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **more)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run
