"""Lays a workflow out in rows, each step below all that it waits for."""

from __future__ import annotations

from collections import defaultdict
from graphlib import TopologicalSorter
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from chervil.operations.workflows import Step
from chervil.store.records import When

WIDTH, HEIGHT = 196, 52
_COLUMN, _ROW, _MARGIN = WIDTH + 20, HEIGHT + 44, 4
_WIDEST_ROW = 5  # in a wider one, steps of one name and state share a box


class Box(Struct, eq=False):
    steps: list[Step]
    x: float = 0.0
    y: float = 0.0


class Arrow(NamedTuple):
    path: str
    when: When


class Graph(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]
    width: int
    height: int
    box_size: tuple[int, int] = (WIDTH, HEIGHT)


def lay_out(steps: list[Step]) -> Graph:
    rows = [_boxes(row) for row in _rows(steps)]
    widest = max(map(len, rows))
    box_of = {step.id: box for row in rows for box in row for step in box.steps}
    arrows = []
    for depth, row in enumerate(rows):
        above = {
            box: dict.fromkeys(
                (box_of[edge.parent], edge.when)
                for step in box.steps
                for edge in step.parents
                if edge.parent in box_of
            )
            for box in row
        }
        # Under the middle of its parents, so that few arrows cross.
        row.sort(key=lambda box: fmean([parent.x for parent, _ in above[box]] or [0]))
        for column, box in enumerate(row):
            box.x, box.y = _MARGIN + (column + (widest - len(row)) / 2) * _COLUMN, _MARGIN + depth * _ROW
            arrows += [Arrow(_curve(parent, box), when) for parent, when in above[box]]
    width, height = (widest - 1) * _COLUMN + WIDTH, (len(rows) - 1) * _ROW + HEIGHT
    return Graph([box for row in rows for box in row], arrows, width + 2 * _MARGIN, height + 2 * _MARGIN)


def _rows(steps: list[Step]) -> list[list[Step]]:
    known = {step.id for step in steps}
    parents = {step.id: [edge.parent for edge in step.parents if edge.parent in known] for step in steps}
    depths: dict[str, int] = {}
    for step_id in TopologicalSorter(parents).static_order():
        depths[step_id] = max((depths[parent] + 1 for parent in parents[step_id]), default=0)
    rows: list[list[Step]] = [[] for _ in range(max(depths.values()) + 1)]
    for step in steps:
        rows[depths[step.id]].append(step)
    return rows


def _boxes(row: list[Step]) -> list[Box]:
    alike: dict[object, list[Step]] = defaultdict(list)
    for step in row:
        alike[(step.name, step.state) if len(row) > _WIDEST_ROW else step.id].append(step)
    return [Box(steps) for steps in alike.values()]


def _curve(parent: Box, child: Box) -> str:
    start, end = parent.x + WIDTH / 2, child.x + WIDTH / 2
    top, bottom = parent.y + HEIGHT, child.y - 2
    bend = bottom - (_ROW - HEIGHT) / 2
    return f"M{start:g} {top:g}C{start:g} {bend + 4:g} {end:g} {bend - 10:g} {end:g} {bottom:g}"
