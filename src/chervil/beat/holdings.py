"""The entries that one scheduler answers for: those of its source, and those added at run time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from chervil.beat import rules
from chervil.beat.entries import Entry
from chervil.beat.registry import Registry, Row, new_revision
from chervil.beat.rules import Standing
from chervil.beat.sealing import Sealer
from chervil.client import roster
from chervil.exceptions import OperationalError
from chervil.store.calls import pages

log = logging.getLogger("chervil.beat")

# Gives entries by name. It is called on every pass, and returns the same object until they change.
Source = Callable[[], Mapping[str, Entry]]

_PUBLISHED_AT_ONCE = 200


class Holdings:
    def __init__(self, registry: Registry, sealer: Sealer, source: Source) -> None:
        self._registry = registry
        self._sealer = sealer
        self._source = source
        self._own: Mapping[str, Entry] = {}
        self._unpublished: set[str] = set()
        self._opened: dict[str, tuple[str, Entry]] = {}
        self._generation: bytes | None = None
        self._copies: dict[
            str, tuple[str, bytes]
        ] = {}  # of run-time entries: the version, and its sealed form
        self.versions: dict[str, str] = {}  # of its own entries

    def read_source(self) -> bool:
        """Says whether the entries have changed."""
        if (own := self._source()) is self._own:
            return False
        versions = {name: self._sealer.version(entry) for name, entry in own.items()}
        self._unpublished |= {name for name in own if versions[name] != self.versions.get(name)}
        self._own, self.versions = own, versions
        return True

    def answers_for(self, name: str, standing: Standing) -> bool:
        return not standing.is_from_code or standing.version == self.versions.get(name)

    def publish(self, now: float) -> dict[str, Standing]:
        """Puts its own entries in force where the rules allow, and returns where all entries then stand."""
        generation = roster.generation(self._registry.store)
        if self._generation not in (None, generation):
            self._restore()
        self._generation = generation
        while True:
            rows = self._registry.rows()
            # Read second: a scheduler announces itself before it publishes, so none is taken for dead.
            held = {version for scheduler in self._registry.schedulers() for version in scheduler.versions}
            swaps = [
                row.swap(name, rules.adopt(row.standing, self._own[name], version, True, now))
                for name, version in self.versions.items()
                for row in [rows.get(name, Row())]
                if rules.may_take_over(row.standing, version, name in self._unpublished, held)
            ]
            if not swaps:
                break
            self._registry.store.add([], [*swaps[:_PUBLISHED_AT_ONCE], new_revision()])
        standings = {name: row.standing for name, row in rows.items() if row.standing}
        for name in self._unpublished & standings.keys():
            if not standings[name].is_from_code:
                log.warning("The schedule %r was added at run time, and hides the one in the code.", name)
        self._unpublished.clear()
        self._opened = {name: opened for name, opened in self._opened.items() if name in standings}
        self._copy(standings)
        return standings

    def _copy(self, standings: Mapping[str, Standing]) -> None:
        """A program may add its entries only as it starts, so they must outlast the store's data."""
        versions = {name: each.version for name, each in standings.items() if not each.is_from_code}
        kept = {name: copy for name, copy in self._copies.items() if versions.get(name) == copy[0]}
        for page in pages([name for name in versions if name not in kept]):
            kept |= {
                name: (versions[name], data) for name, data in self._registry.sealed_entries(page).items()
            }
        if roster.generation(self._registry.store) == self._generation:
            self._copies = kept

    def _restore(self) -> None:
        present = self._registry.rows()
        for name, (version, sealed) in self._copies.items():
            try:
                if name not in present:
                    self._registry.put(self._sealer.open(name, version, sealed), version, sealed)
            except OperationalError:
                raise
            except Exception as error:
                log.error("The schedule %r was lost with the store's data. Add it again. %r", name, error)

    def fetch(self, standings: Mapping[str, Standing]) -> dict[str, bytes]:
        """The sealed form of those entries that `entry` has yet to open."""
        names = [
            name
            for name, standing in standings.items()
            if not standing.is_from_code and self._opened.get(name, ("",))[0] != standing.version
        ]
        return self._registry.sealed_entries(names)

    def entry(self, name: str, standing: Standing, sealed: Mapping[str, bytes]) -> Entry:
        if standing.is_from_code:
            return self._own[name]
        if self._opened.get(name, ("",))[0] != standing.version:
            entry = self._sealer.open(name, standing.version, sealed.get(name, b""))
            self._opened[name] = standing.version, entry
        return self._opened[name][1]
