"""Runs the programs named on the command line in one mode, and writes down what each observed."""

import json
import sys
import traceback
from importlib import import_module

from tests.oracle import ledger
from tests.oracle.app import FOLDER, MODE, app, marker
from tests.oracle.observe import settle


def observe(program):
    topic, name = program.split(".")
    module = import_module(f"tests.oracle.programs.{topic}")
    ledger.clear()
    detail = ""
    try:
        value = module.run_seed(int(name[5:])) if topic == "random" else getattr(module, name)()
    except Exception as error:
        value, detail = f"raised {type(error).__name__}", traceback.format_exc(limit=-4)
    settle()
    seen = ledger.observation(value)
    if topic == "random":  # Celery gives a chord's body the values of a nested group in no fixed order
        seen["notes"] = sorted(([label, *map(unordered, rest)] for label, *rest in seen["notes"]), key=str)
    return {"seen": seen, "detail": detail}


def unordered(value):
    return sorted(map(unordered, value), key=str) if isinstance(value, list) else value


if __name__ == "__main__":
    for module_name in app.conf.include:
        import_module(module_name)
    if MODE.worker:
        marker.delay().get(timeout=120)
    observations = {program: observe(program) for program in sys.argv[1:]}
    (FOLDER / "observations.json").write_text(json.dumps(observations))
