"""An app's configuration, `app.conf`: its defaults, its spellings, and what becomes of Celery's settings."""

from chervil.settings.defaults import CELERY_DEFAULTS, DEFAULTS
from chervil.settings.mapping import Settings
from chervil.settings.names import read_object
from chervil.settings.review import check_settings

__all__ = ["CELERY_DEFAULTS", "DEFAULTS", "Settings", "check_settings", "read_object"]
