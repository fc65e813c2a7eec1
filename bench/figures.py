"""A run's raw figures, and the file that keeps them."""

import statistics
from pathlib import Path

import msgspec

from bench.races import RATE, Reading
from bench.roster import BARE, CHERVIL, CONTENDERS, is_python_peer
from bench.scenarios import SCENARIOS


class Figure(msgspec.Struct):
    unit: str
    samples: list[float] = []

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    @property
    def speed(self) -> float:
        """Larger is better, whatever the unit."""
        return self.value if self.unit == RATE else 1 / self.value

    @property
    def text(self) -> str:
        """With its unit, unless that is jobs a second."""
        return str(self) if self.unit == RATE else f"{self} {self.unit}"

    def __str__(self) -> str:
        value = float(f"{self.value:.3g}")
        return f"{value:,.0f}" if value >= 100 else f"{value:g}"


class Cell(msgspec.Struct):
    """What one contender did in one scenario on one store."""

    figures: dict[str, Figure] = {}  # by the reading's detail
    failure: str | None = None

    @property
    def figure(self) -> Figure | None:
        """The only figure of a race. One failed trial voids the others."""
        return None if self.failure else self.figures.get("")

    def record(self, reading: Reading) -> None:
        self.figures.setdefault(reading.detail, Figure(reading.unit)).samples.append(reading.value)


class Run(msgspec.Struct):
    command: str
    date: str
    machine: str
    versions: dict[str, str] = {}
    cells: dict[str, dict[str, dict[str, Cell]]] = {}  # by store, scenario and contender

    @classmethod
    def load(cls, path: Path) -> "Run":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    @classmethod
    def merge(cls, runs: list["Run"]) -> "Run":
        """Later runs replace the cells of earlier ones."""
        commands = {run.command for run in runs}
        merged = cls(
            commands.pop() if len(commands) == 1 else "python -m bench", runs[-1].date, runs[-1].machine
        )
        for run in runs:
            merged.versions |= run.versions
            for store, rows in run.cells.items():
                for scenario, row in rows.items():
                    merged.cells.setdefault(store, {}).setdefault(scenario, {}).update(row)
        return merged

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        draft.replace(path)

    def cell(self, store: str, scenario: str, contender: str) -> Cell:
        return self.cells.setdefault(store, {}).setdefault(scenario, {}).setdefault(contender, Cell())

    def row(self, store: str, scenario: str) -> dict[str, Cell]:
        return self.cells.get(store, {}).get(scenario, {})

    def race(self, store: str, name: str) -> dict[str, Cell]:
        """A race's cells in the roster's order, with stand-ins for the contenders that could not enter."""
        scenario, row = SCENARIOS[name], self.row(store, name)
        if row and scenario.stand_in:
            others = self.row(store, scenario.stand_in).items()
            row = row | {
                contender: cell for contender, cell in others if not scenario.admits(store, contender)
            }
        return {
            contender: row[contender] for contender in CONTENDERS if contender in row and contender != BARE
        }

    @property
    def has_failures(self) -> bool:
        return any(
            cell.failure for rows in self.cells.values() for row in rows.values() for cell in row.values()
        )


def fastest_python_peer(row: dict[str, Cell]) -> str | None:
    speeds = {name: cell.figure.speed for name, cell in row.items() if cell.figure and is_python_peer(name)}
    return max(speeds, key=speeds.__getitem__, default=None)


def ratio(row: dict[str, Cell], contender: str = CHERVIL) -> float | None:
    """How many times faster a contender is than the fastest Python peer of its row."""
    peer = fastest_python_peer(row)
    if peer and contender in row and (figure := row[contender].figure):
        return figure.speed / row[peer].figure.speed
    return None
