"""Found in Celery's place by a new process whose path has this folder. It hands over to the finder."""

import sys
from importlib import import_module

del sys.modules["celery"]
import_module("chervil.as_celery")
import_module("celery")
