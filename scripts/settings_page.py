"""Writes the tables of docs/settings.md: `python -m scripts.settings_page docs/settings.md`."""

from __future__ import annotations

import sys
from pathlib import Path

from chervil.client.celery_settings import ROWS, TABLE, Standing
from chervil.client.settings import DEFAULTS

MARKER = "<!-- The rest is written by: python -m scripts.settings_page docs/settings.md -->"

_INTRODUCTIONS = {
    Standing.HONOURED: "These mean what they mean in Celery.",
    Standing.UNNECESSARY: "These may be set to anything, and change nothing.",
    Standing.REFUSED: "Setting one, where it would change anything in Celery, is an error that names it.",
}


def with_tables(page: str) -> str:
    lines = [page.partition(MARKER)[0] + MARKER]
    for standing, introduction in _INTRODUCTIONS.items():
        lines += ["", f"## Celery's settings: {standing}", "", introduction, ""]
        lines += ["| Settings | Note |", "|---|---|"]
        for row in TABLE:
            if row.standing is standing:
                lines.append(f"| {', '.join(f'`{name}`' for name in sorted(row.defaults))} | {row.note} |")
    lines += ["", "## Chervil's own settings", "", "| Setting | Default |", "|---|---|"]
    lines += [f"| `{name}` | `{value}` |" for name, value in sorted(DEFAULTS.items()) if name not in ROWS]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text()))
