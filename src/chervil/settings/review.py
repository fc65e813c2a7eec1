"""Holds an app's settings against the table."""

from __future__ import annotations

from chervil.exceptions import ImproperlyConfigured
from chervil.settings.mapping import Settings
from chervil.settings.table import ROWS, Standing


def is_refused(conf: Settings, name: str) -> bool:
    row = ROWS[name]
    if row.standing is not Standing.REFUSED:
        return False
    value, default = conf[name], row.defaults[name]
    return value is not None and value != default and bool(row.matters(conf))


def check_settings(conf: Settings) -> None:
    """Never shows a value, which may be a password."""
    if refused := [name for name in ROWS if is_refused(conf, name)]:
        raise ImproperlyConfigured(
            " ".join(f"The setting {name} cannot be honoured. {ROWS[name].note}" for name in refused)
        )
