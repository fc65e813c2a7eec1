"""Turns a run into tables, for the terminal and for docs/benchmarks.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import rich.box
import rich.table

from bench.figures import Cell, Run, fastest_python_peer, ratio
from bench.races import RATE
from bench.roster import CHERVIL, CONTENDERS
from bench.scenarios import SCENARIOS
from bench.stores import RECORD_STORES, STORES

START, END = "<!-- figures: start -->", "<!-- figures: end -->"
STAND_IN = "†"
STAND_IN_NOTE = f"{STAND_IN} One by one: it has no bulk call."
NOTHING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    @property
    def note(self) -> str:
        return STAND_IN_NOTE if any(STAND_IN in text for row in self.rows for text in row) else ""

    def __rich__(self) -> rich.table.Table:
        first, *others = self.header
        columns = [rich.table.Column(title, justify="right", overflow="fold") for title in others]
        table = rich.table.Table(
            first, *columns, title=self.title, caption=self.note, box=rich.box.SIMPLE_HEAD, padding=0
        )
        for row in self.rows:
            table.add_row(*row)
        return table

    def markdown(self) -> str:
        rule = ["---", *["---:"] * (len(self.header) - 1)]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in (self.header, rule, *self.rows))
        return f"### {self.title}\n\n{lines}\n\n{self.note}".strip()


def race_row(run: Run, store: str, name: str) -> dict[str, Cell]:
    """A race's cells in the roster's order, with stand-ins for the contenders that could not enter."""
    scenario, row = SCENARIOS[name], run.row(store, name)
    if row and scenario.stand_in:
        others = run.row(store, scenario.stand_in).items()
        row = row | {contender: cell for contender, cell in others if not scenario.admits(store, contender)}
    return {contender: row[contender] for contender in CONTENDERS if contender in row}


def figure_text(store: str, scenario: str, contender: str, cell: Cell | None) -> str:
    if cell is None or cell.figure is None:
        return "failed" if cell and cell.failure else NOTHING
    unit = "" if cell.figure.unit == RATE else f" {cell.figure.unit}"
    return f"{cell.figure}{unit}{'' if SCENARIOS[scenario].admits(store, contender) else STAND_IN}"


def ratio_text(row: dict[str, Cell]) -> str:
    if times := ratio(row):
        return f"{times:.{2 if times < 2 else 1}f}x {CONTENDERS[fastest_python_peer(row)].title}"
    return NOTHING


def tables(run: Run) -> list[Table]:
    every = [*(_race_table(run, store) for store in STORES), _footprint_table(run)]
    return [table for table in every if table.rows]


def write_page(run: Run, page: Path, chart: Path) -> None:
    """Replaces what lies between the page's markers."""
    text = page.read_text()
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    parts = [
        text[: text.index(START) + len(START)],
        f"![Each contender's speed on each store, as in the tables below]({chart.name})",
        f"Measured on {run.date} with `{run.command}`, on {run.machine}.\nVersions: {versions}.",
        *(table.markdown() for table in tables(run)),
        text[text.index(END) :],
    ]
    page.write_text("\n\n".join(parts))


def _race_table(run: Run, store: str) -> Table:
    races = {name: race_row(run, store, name) for name, scenario in SCENARIOS.items() if scenario.is_race}
    entrants = [name for name in CONTENDERS if any(name in row for row in races.values())]
    header = ["Jobs a second", *(CONTENDERS[name].title for name in entrants), "Chervil's ratio"]
    rows = [
        [
            SCENARIOS[scenario].title,
            *(figure_text(store, scenario, name, row.get(name)) for name in entrants),
            ratio_text(row),
        ]
        for scenario, row in races.items()
        if row
    ]
    return Table(STORES[store].title, header, rows)


def _footprint_table(run: Run) -> Table:
    stores = [store for store in RECORD_STORES if store in run.cells]
    rows: dict[str, dict[str, str]] = {}
    for title, store, text in _footprint_texts(run, stores):
        rows.setdefault(title, {})[store] = text
    return Table(
        "Chervil alone",
        ["Measure", *(STORES[store].title for store in stores)],
        [[title, *(texts.get(store, NOTHING) for store in stores)] for title, texts in rows.items()],
    )


def _footprint_texts(run: Run, stores: list[str]) -> Iterator[tuple[str, str, str]]:
    for name, scenario in SCENARIOS.items():
        for store in stores:
            if scenario.is_race or not (cell := run.row(store, name).get(CHERVIL)):
                continue
            if cell.failure:
                yield scenario.title, store, "failed"
            for detail, figure in cell.figures.items():
                yield f"{scenario.title}: {detail}".removesuffix(": "), store, f"{figure} {figure.unit}"
