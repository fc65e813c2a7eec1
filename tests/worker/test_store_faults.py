"""A running worker whose store loses its file, or starts to evict."""

import subprocess
import sys

from tests.support.redis_topologies import command
from tests.support.servers import RedisServer


def test_a_worker_runs_new_jobs_after_its_file_is_deleted(project, tmp_path):
    core = project.load("core", f"sqlite:///{tmp_path}/gone.db")
    worker = project.worker("-c", 1)
    assert core.work.delay("before").get(timeout=30) == "before"
    (tmp_path / "gone.db").unlink()
    assert core.work.delay("after").get(timeout=30) == "after"
    worker.wait_for_log("was deleted or replaced")


def test_a_worker_notices_a_policy_that_evicts_and_outlives_a_loss(project):
    with RedisServer() as server:
        core = project.load("core", server.url)
        worker = project.worker("-c", 1)
        lost = core.work.apply_async(["lost"], countdown=3_600)
        command(server, "CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        worker.wait_for_log("allkeys-lru")
        command(server, "DEL", "{chervil}:jobs")
        command(server, "CONFIG", "SET", "maxmemory-policy", "noeviction")
        worker.wait_for_log(lost.id)
        assert core.work.delay("after").get(timeout=30) == "after"
        assert "Lost the connection" not in worker.log
        worker.stop()


def test_a_worker_that_accepts_the_risk_lets_its_tasks_send(tmp_path):
    with RedisServer("--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru") as server:
        (tmp_path / "shop.py").write_text(
            f"from chervil import Chervil\napp = Chervil(store='{server.url}')\n"
            "@app.task\ndef count(n):\n    print('ran', n)\n    if n: count.delay(n - 1)\n"
        )
        send = "import shop; shop.app.conf.store_accept_risks = True; shop.count.delay(1)"
        subprocess.run([sys.executable, "-c", send], cwd=tmp_path, check=True)
        worker = ["-m", "chervil", "-A", "shop", "worker", "-c", "1", "--burst", "--accept-store-risks"]
        ran = subprocess.run(
            [sys.executable, *worker], cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
    assert "ran 0" in ran.stdout + ran.stderr
