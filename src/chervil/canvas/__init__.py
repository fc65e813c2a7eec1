"""Workflows. `signatures` and `primitives` describe one, `compiler` makes it a graph, `submit` stores it."""

from chervil.canvas.primitives import (
    StampingVisitor,
    chain,
    chord,
    chunks,
    group,
    maybe_signature,
    signature,
    subtask,
    xmap,
    xstarmap,
)
from chervil.canvas.signatures import Signature

__all__ = [
    "Signature",
    "StampingVisitor",
    "chain",
    "chord",
    "chunks",
    "group",
    "maybe_signature",
    "signature",
    "subtask",
    "xmap",
    "xstarmap",
]
