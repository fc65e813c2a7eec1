"""Seeded workflows, nested, with failures, retries, replacements, callbacks, errbacks and empty parts."""

from itertools import count
from random import Random

from tests.oracle.app import chain, chord, errback, group, step
from tests.oracle.observe import run

ENDINGS = ["fail", "fail", "exhaust", "ignore", "reject"]


class Writer:
    """Writes a workflow as source text, so that a difference shows the program that caused it."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.numbers = count(1)
        # With two bad endings, what runs would depend on which came first.
        self.bad_step = self.random.choice([None, None, 1, 2, 3, 4])
        self.step_numbers = count(1)

    def workflow(self, depth):
        kind = self.random.choice(["step", "chain", "chain", "group", "chord"]) if depth else "step"
        if kind == "step":
            text = self.step(depth)
        elif kind == "chain":
            text = f"chain({self.parts(depth, [2, 2, 3])})"
        elif kind == "group":
            text = f"group([{self.parts(depth, [0, 1, 2, 2, 2, 3])}])"
        else:
            text = f"chord([{self.parts(depth, [0, 1, 2, 2, 2])}], {self.workflow(depth - 1)})"
        if kind != "group" and self.random.random() < 0.12:
            text = f"linked({text}, step('callback{next(self.numbers)}'))"
        if self.random.random() < 0.15:
            text = f"guarded({text}, errback('errback{next(self.numbers)}'))"
        return text

    def parts(self, depth, sizes):
        return ", ".join(self.workflow(depth - 1) for _ in range(self.random.choice(sizes)))

    def step(self, depth):
        number, luck = next(self.step_numbers), self.random.random()
        if number == self.bad_step:
            return f"step('s{number}', '{self.random.choice(ENDINGS)}')"
        if luck < 0.12:
            return f"step('s{number}', 'retry')"
        if luck < 0.24:
            return f"step('s{number}', into={self.workflow(self.random.choice([0, 1]))})"
        return f"step('s{number}')" + (".set(immutable=True)" if luck > 0.9 else "")


def linked(workflow, callback):
    workflow.link(callback)
    return workflow


def guarded(workflow, handler):
    workflow.link_error(handler)
    return workflow


def run_seed(seed):
    source = Writer(seed).workflow(depth=2)
    words = (chain, chord, errback, group, guarded, linked, step)
    names = dict(zip("chain chord errback group guarded linked step".split(), words, strict=True))  # noqa: SIM905
    try:
        return source, run(eval(source, names))
    except Exception as error:
        return source, f"raised {type(error).__name__}"
