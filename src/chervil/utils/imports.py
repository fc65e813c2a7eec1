"""Imports the optional package behind a feature when the feature is first used."""

from __future__ import annotations

import importlib
from typing import Any

from chervil.exceptions import MissingExtra, UnknownEncoding


class MissingCodec(MissingExtra, UnknownEncoding):
    """Also an `UnknownEncoding`, so that a job waits for a worker that has the package."""


def require(module: str, feature: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingCodec.naming(feature, extra) from error
