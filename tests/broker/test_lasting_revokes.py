"""A revoke on a broker reaches workers that start after it was sent."""

import pytest

from chervil.exceptions import TaskRevokedError

PATIENCE = 30


@pytest.mark.parametrize("backend", ["redis", "sql"])
def test_a_revoke_holds_with_no_worker_up(new_fleet, tmp_path, backend):
    settings = {"backend": f"db+sqlite:///{tmp_path}/results.db"} if backend == "sql" else {}
    fleet = new_fleet(**settings)
    fleet.settings["control_exchange"] = fleet.queue
    tasks = fleet.producer()
    revoked = [tasks.mark.delay(number) for number in range(20)]
    for result in revoked:
        result.revoke()
    kept = tasks.mark.delay("kept")

    fleet.launch_worker("chervil", "-c", 1)
    assert kept.get(timeout=PATIENCE) == "kept"
    for result in revoked:
        with pytest.raises(TaskRevokedError):
            result.get(timeout=PATIENCE)
    assert fleet.keys("start") == ["kept"]
