import subprocess
import sys

from chervil import Chervil

app = Chervil("shop")


@app.task
def backup(kind): ...


@app.task
def invoice(customer): ...


def before():
    """`run_cron` needs a scheduler, which here has none of the page's code."""
    global beat
    with open("bare.py", "w") as module:
        module.write("from chervil import Chervil\napp = Chervil()\n")
    beat = subprocess.Popen([sys.executable, "-m", "chervil", "-A", "bare", "beat"])
    app.add_cron("probe", 0.05, queue="probes", job="probe")
    assert app.queue("probes").pull(timeout=60)
    app.remove_cron("probe")


def after(page):
    beat.kill()
    assert "invoice-42" in [each.name for each in app.list_crons()]
