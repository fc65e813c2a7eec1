"""Lists the programs without importing them, since importing one builds an app."""

import ast
from pathlib import Path

SEEDS = range(80)
_FILES = sorted(Path(__file__).with_name("programs").glob("*.py"))
TOPICS = [path.stem for path in _FILES]

# A program is a public function with no decorator and no parameter.
WRITTEN = [
    f"{path.stem}.{node.name}"
    for path in _FILES
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef)
    and not (node.decorator_list or node.args.args or node.name.startswith("_"))
]
PROGRAMS = WRITTEN + [f"random.seed_{seed:03}" for seed in SEEDS]
