"""Runs a page's Python samples: `python samples.py PAGE.md`, in an empty folder.

The blocks run in order as the module `tasks`, and `expression  # => value` lines are checked. If the page
waits for a job, a real worker runs on its definitions, and is replaced only when the page makes another app.

`scaffolds/<page>.py` has the names that a page takes for granted. Its `before()` runs first, and its
`after(page)` checks what the samples did. Only Chervil is needed here, so the install check uses this too.
"""

import ast
import asyncio
import inspect
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

SCAFFOLDS = Path(__file__).with_name("scaffolds")
MODULE = Path("tasks.py")

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_SERVER = re.compile(r'"(redis|amqp|postgresql)s?://[^"]*"')
_WAITS = re.compile(r"\.(a?get|finished|stream)\(")
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SETS_UP = re.compile(r"app = |app\.conf|\w+ = app\.queue\(\S+\)$")


@dataclass
class Statement:
    path: Path
    node: ast.stmt
    expected: str

    @property
    def source(self):
        return ast.unparse(self.node)

    @property
    def makes_app(self):
        return self.source.startswith("app = ")

    @property
    def is_for_worker(self):
        return (
            self.path.parent == SCAFFOLDS
            or isinstance(self.node, _DEFINITIONS)
            or _SETS_UP.match(self.source)
        )

    def run(self, names):
        if not self.expected:
            self._evaluate(ast.Module([self.node], []), "exec", names)
            return
        value = self._evaluate(ast.Expression(self.node.value), "eval", names)
        assert value == eval(self.expected, names), f"{self.path}:{self.node.lineno} gave {value!r}"

    def _evaluate(self, tree, mode, names):
        code = compile(tree, self.path, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        value = eval(code, names)
        return asyncio.run(value) if code.co_flags & inspect.CO_COROUTINE else value


def blocks(page, *languages):
    """The page's fenced blocks, each padded so that its line numbers are the page's."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in _FENCE.finditer(text)
        if match[1] in languages
    ]


def statements(path, source):
    """A server's URL becomes that of the test's own, which is in a variable such as `SAMPLE_REDIS`."""
    source = _SERVER.sub(lambda url: repr(os.environ[f"SAMPLE_{url[1].upper()}"]), source)
    source = source.replace("port=9101", "port=0")
    lines = source.splitlines()
    found = [
        Statement(path, node, lines[node.end_lineno - 1].partition("# => ")[2])
        for node in ast.parse(source, path).body
    ]
    checked = sum(bool(each.expected) for each in found)
    assert checked == source.count("# => "), f"{path} has a `# =>` that follows no top-level expression"
    return found


@contextmanager
def worker(script, start):
    """Serves the app that `script[start]` makes, with all that the page defines before its next one."""
    end = next((at for at in range(start + 1, len(script)) if script[at].makes_app), len(script))
    MODULE.write_text("\n".join(each.source for each in script[:end] if each.is_for_worker))
    with subprocess.Popen([sys.executable, "-m", "chervil", "-A", MODULE.stem, "worker", "-c2"]) as process:
        try:
            yield
        finally:
            process.kill()  # its children end with it


def run(page):
    scaffold = SCAFFOLDS / f"{page.stem}.py"
    script = statements(scaffold, scaffold.read_text()) if scaffold.exists() else []
    script += [each for block in blocks(page, "python") for each in statements(page, block)]
    needs_worker = any(_WAITS.search(each.source) for each in script)

    module = sys.modules[MODULE.stem] = ModuleType(MODULE.stem)
    module.__file__ = str(MODULE.resolve())
    sys.path.insert(0, os.getcwd())
    with ExitStack() as serving:
        for at, statement in enumerate(script):
            if statement.path == page:
                vars(module).pop("before", lambda: None)()
            statement.run(vars(module))
            if needs_worker and statement.makes_app:
                serving.close()
                serving.enter_context(worker(script, at))
        if hasattr(module, "after"):
            module.after(module)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
