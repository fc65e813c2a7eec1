"""Copes with what is not imported: the optional package behind a feature, and the names in annotations."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from chervil.exceptions import MissingExtra, UnknownEncoding


class MissingCodec(MissingExtra, UnknownEncoding):
    """Also an `UnknownEncoding`, so that a job waits for a worker that has the package."""


def require(module: str, feature: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingCodec.naming(feature, extra) from error


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """`inspect.signature`, for a function whose annotations may be imported only under `TYPE_CHECKING`."""
    lazily: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        lazily["annotation_format"] = importlib.import_module("annotationlib").Format.FORWARDREF
    return inspect.signature(function, follow_wrapped=follow_wrapped, **lazily)
