"""Random workflows over the `step` task of tests/apps/canvas.py, and what running one in order gives."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from chervil import chain, chord, group

FAILED = object()


@dataclass
class Node:
    kind: str  # "step", "chain", "group" or "chord"
    parts: list  # of a step: its replacement, if it has one
    key: str = ""
    fails: bool = False
    immutable: bool = False
    seconds: float = 0.0


def generate(seed, depth=4, longest_sleep=0.002):
    dice, numbers = random.Random(seed), itertools.count()
    failure_rate = dice.choice([0, 0, 0.1])

    def node(depth, kinds=("step", "step", "chain", "group", "chord")):
        kind = dice.choice(kinds) if depth else "step"
        if kind == "step":
            becomes = [node(depth - 1)] if depth and dice.random() < 0.25 else []
            fails, immutable = dice.random() < failure_rate, dice.random() < 0.3
            return Node(
                kind, becomes, f"{seed}.{next(numbers)}", fails, immutable, dice.random() * longest_sleep
            )
        if kind == "chord":
            return Node(kind, [several("group", depth, 0), node(depth - 1)])
        return several(kind, depth, 0 if kind == "group" else 2)

    def several(kind, depth, least):
        return Node(kind, [node(depth - 1) for _ in range(dice.randint(least, 3))])

    return node(depth, ("chain", "group", "chord"))


def build(node, step):
    parts = [build(part, step) for part in node.parts]
    if node.kind == "step":
        sig = step.s(
            key=node.key, fails=node.fails, seconds=node.seconds, becomes=parts[0] if parts else None
        )
        return sig.set(immutable=node.immutable)
    return chord(*parts) if node.kind == "chord" else {"chain": chain, "group": group}[node.kind](parts)


def interpret(node):
    """The value, or FAILED, and how often each step runs."""
    runs = Counter()

    def run(node, inputs):
        if node.kind == "step":
            runs[node.key] += 1
            inputs = [] if node.immutable else inputs
            if node.fails:
                return FAILED
            return run(node.parts[0], inputs) if node.parts else [node.key, *inputs]
        if node.kind == "group":
            values = [run(member, inputs) for member in _members(node)]
            return FAILED if FAILED in values else values
        for part in node.parts if node.kind == "chord" else _links(node):
            if (value := run(part, inputs)) is FAILED:
                break
            inputs = [value]
        return value

    return run(node, []), runs


def _members(node):
    return [leaf for part in node.parts for leaf in (_members(part) if part.kind == "group" else [part])]


def _links(node):
    def spliced(node):
        return [link for part in node.parts for link in (spliced(part) if part.kind == "chain" else [part])]

    links = [link for link in spliced(node) if link.kind != "group" or link.parts] or spliced(node)[-1:]
    return [link.parts[0] if link.kind == "group" and len(link.parts) == 1 else link for link in links]
