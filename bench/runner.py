"""Runs the chosen trials, and saves each figure as it comes."""

import contextlib
import datetime
import os
import platform
import re
import sys
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import psutil
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from bench.figures import Run, ratio
from bench.races import Entry
from bench.roster import BARE, CHERVIL, CONTENDERS, is_python_peer, output
from bench.scenarios import SCENARIOS
from bench.stores import STORES, Store
from bench.trial import TrialFailed
from tests.support.servers import MissingProgram

HEADLINE_REPEATS = 3
CLOSE = 0.75  # a peer with this share of the fastest one's speed might yet overtake it


@dataclass
class Runner:
    stores: list[str]
    scenarios: list[str]
    contenders: list[str]
    repeats: int | None
    seconds: float
    churn_minutes: int
    console: Console

    def run(self, command: str, path: Path) -> Run:
        run = Run(command, str(datetime.date.today()), _machine(), {"Python": platform.python_version()})
        with contextlib.ExitStack() as stack:
            entries = self._entries(run, self._open_stores(run, stack))
            turns = [
                (repeat, key)
                for repeat in range(self.repeats or HEADLINE_REPEATS)
                for key in entries
                if self.repeats or repeat == 0 or SCENARIOS[key[1]].is_headline
            ]
            self.console.print(
                f"Up to {len(turns)} trials, in about {self._minutes(turns):.0f} minutes on two idle cores."
            )
            # Drawn between trials only: a live display would take CPU from the contenders.
            columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
            progress = stack.enter_context(Progress(*columns, console=self.console, auto_refresh=False))
            bar = progress.add_task("", total=len(turns))
            for repeat, key in turns:
                if repeat == 0 or self._is_worth_repeating(run, *key):
                    progress.update(bar, description=f"{' '.join(key):<36}", refresh=True)
                    self._measure(run, key, entries[key], path)
                progress.advance(bar)
        return run

    def _minutes(self, turns: list[tuple[int, tuple[str, str, str]]]) -> float:
        names = [scenario for _, (_, scenario, _) in turns]
        costs = [SCENARIOS[name].cost for name in names]
        seconds = sum(fixed + lengths * self.seconds for fixed, lengths in costs)
        return max(1, seconds / 60 + self.churn_minutes * names.count("churn"))

    def _open_stores(self, run: Run, stack: contextlib.ExitStack) -> dict[str, Store]:
        stores = {}
        for name in self.stores:
            if not any(self._entrants(name, scenario) for scenario in self.scenarios):
                continue
            try:
                stores[name] = stack.enter_context(contextlib.closing(STORES[name]()))
                run.versions[stores[name].title] = stores[name].version
            except MissingProgram as missing:
                self.console.print(f"Skipping {STORES[name].title}: {missing}.")
        return stores

    def _entrants(self, store: str, scenario: str) -> list[str]:
        return [name for name in self.contenders if SCENARIOS[scenario].admits(store, name)]

    def _entries(self, run: Run, stores: dict[str, Store]) -> dict[tuple[str, str, str], Entry]:
        entries = {
            (store, scenario, name): Entry(
                CONTENDERS[name],
                stores[store],
                SCENARIOS[scenario].workload,
                self.seconds,
                self.churn_minutes,
            )
            for scenario in self.scenarios
            for store in stores
            for name in self._entrants(store, scenario)
        }
        for contender in dict.fromkeys(CONTENDERS[name] for *_, name in entries if name != BARE):
            with self.console.status(f"Installing {contender.title}"):
                contender.environment.prepare()
            run.versions[contender.title] = contender.environment.version(contender.package)
        return entries

    def _is_worth_repeating(self, run: Run, store: str, scenario: str, name: str) -> bool:
        """By default, time goes only to the figures that a ratio can rest on."""
        if run.cell(store, scenario, name).failure:
            return False
        if self.repeats or name in (CHERVIL, BARE):
            return True
        return is_python_peer(name) and ratio(run.row(store, scenario), name) >= CLOSE

    def _measure(self, run: Run, key: tuple[str, str, str], entry: Entry, path: Path) -> None:
        cell, label = run.cell(*key), " ".join(key)
        try:
            for reading in SCENARIOS[key[1]].measure(entry):
                cell.record(reading)
                run.save(path)
                self.console.print(f"{label:<36}{reading.value:>12,.2f} {reading.unit} {reading.detail}")
        except (TrialFailed, HTTPException, MissingProgram) as failure:
            cell.failure = str(failure)
            run.save(path)
            self.console.print(f"{label} failed: {failure}", style="red", markup=False)


def _machine() -> str:
    if sys.platform == "darwin":
        processor = output("sysctl", "-n", "machdep.cpu.brand_string")
        cores = os.cpu_count()
    else:
        processor = re.search(r"Model name:\s*(.*)", output("env", "LC_ALL=C", "lscpu"))[1]
        cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.machine()}"
    return f"{cores} cores ({processor}), {memory:.0f} GiB of memory, {system}"
