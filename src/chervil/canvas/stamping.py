"""Stamps: labels put on every step of a workflow, which its tasks read as `request.stamps`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from chervil.canvas.shapes import chain, chord, group
from chervil.canvas.signatures import Signature

Stamps = Mapping[str, Any] | None


class StampingVisitor:
    """Each hook may return stamps for what it is shown."""

    def on_signature(self, sig: Signature, **headers: Any) -> Stamps: ...

    def on_group_start(self, group: Signature, **headers: Any) -> Stamps: ...

    def on_group_end(self, group: Signature, **headers: Any) -> None: ...

    def on_chain_start(self, chain: Signature, **headers: Any) -> Stamps: ...

    def on_chain_end(self, chain: Signature, **headers: Any) -> None: ...

    def on_chord_header_start(self, sig: Signature, **headers: Any) -> Stamps: ...

    def on_chord_header_end(self, sig: Signature, **headers: Any) -> None: ...

    def on_chord_body(self, sig: Signature, **headers: Any) -> Stamps: ...

    def on_callback(self, callback: Signature, **headers: Any) -> Stamps: ...

    def on_errback(self, errback: Signature, **headers: Any) -> Stamps: ...


def stamp(sig: Signature, visitor: StampingVisitor | None, append: bool, stamps: Mapping[str, Any]) -> None:
    def visit(hook: str, shown: Signature = sig) -> dict[str, Any]:
        return {**stamps, **((visitor and getattr(visitor, hook)(shown, **stamps)) or {})}

    sig._copy_parts()
    if isinstance(sig, chord):
        stamp(sig.header, visitor, append, visit("on_chord_header_start"))
        visit("on_chord_header_end")
        if sig.body is not None:
            stamp(sig.body, visitor, append, visit("on_chord_body"))
    elif isinstance(sig, chain | group):
        inner = visit(f"on_{sig.subtask_type}_start")
        for part in sig.parts:
            stamp(part, visitor, append, inner)
        visit(f"on_{sig.subtask_type}_end")
    else:
        _write(sig.options, visit("on_signature"), append)
    for option, hook in (("link", "on_callback"), ("link_error", "on_errback")):
        if callbacks := [callback.clone() for callback in sig.callbacks(option)]:
            sig.options[option] = callbacks
            for callback in callbacks:
                stamp(callback, visitor, append, visit(hook, callback))


def _write(options: dict[str, Any], stamps: dict[str, Any], append: bool) -> None:
    """As in Celery, stamps lie among the options, and one more option lists their names."""
    stamps.pop("stamped_headers", None)
    names = options.get("stamped_headers") or []
    for name, value in stamps.items():
        if name not in names:
            options[name] = value
        elif append:
            options[name] = [*_listed(options[name]), *_listed(value)]
    options["stamped_headers"] = list(dict.fromkeys([*names, *stamps]))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
