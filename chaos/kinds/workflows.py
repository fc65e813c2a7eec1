"""Jobs that wait for other jobs."""

from chaos.app import Witness, app
from chaos.kinds.base import Expected, Kind, grouped, ran_after
from chaos.kinds.setbacks import fail
from chaos.kinds.simple import double
from chervil import chain, chord, group


@app.task
def step(inputs=(), *, number):
    with Witness(number) as run:
        return run.answer(number + total(inputs))


@app.task(bind=True)
def stand_in(self, inputs, *, number):
    raise self.replace(step.s(inputs, number=number))


def total(inputs):
    """Of one answer or several."""
    return inputs["value"] if isinstance(inputs, dict) else sum(map(total, inputs))


class Graph(Kind):
    """One batch is one graph. `parents` gives, for each job in turn, the positions of those it waits for."""

    parents: tuple[tuple[int, ...], ...]

    @property
    def size(self):
        return len(self.parents)

    def check(self, jobs):
        for graph in grouped(jobs, lambda job: job.sent.first):
            for job, parents in zip(graph, self.parents, strict=True):
                for parent in (graph[position] for position in parents):
                    yield from ran_after(job, parent)
                    if job.runs and parent.ending.state != "completed":
                        yield f"{job} ran without the success of {parent}"


class DependsOn(Graph):
    """A diamond and a tail, across two queues. Each edge is added while its parent may be ending."""

    parents = ((), (0,), (0,), (0,), (1, 2, 3), (4,), (0, 5))

    def send(self, numbers):
        ids = []
        for number, parents in zip(numbers, self.parents, strict=True):
            queue = "other" if number % 2 else "default"
            ids.append(double.apply_async((number,), queue=queue, depends_on=[ids[at] for at in parents]).id)
        return ids


class FailedParent(Graph):
    parents = ((), (0,), (1,))
    must_run = False

    def send(self, numbers):
        ids = [fail.delay(numbers[0]).id]
        for number in numbers[1:]:
            ids.append(double.apply_async((number,), depends_on=ids[-1]).id)
        return ids

    def expected(self, job):
        return Expected("failed", "ValueError")


class Sum(Graph):
    """Each job adds its number to the answers of its parents, so a missing or doubled input shows."""

    def expected(self, job):
        def answer(position):
            return job.sent.first + position + sum(map(answer, self.parents[position]))

        return Expected("completed", answer(job.index))


class Canvas(Sum):
    def send(self, numbers):
        steps = [step.s(number=number).set(task_id=f"step-{number}") for number in numbers]
        self.arrange(steps).delay()
        return [each.id for each in steps]

    def arrange(self, steps):
        raise NotImplementedError


class Chain(Canvas):
    parents = ((), *((position,) for position in range(9)))

    def arrange(self, steps):
        return chain(*steps)


class Chord(Canvas):
    parents = (*[()] * 40, tuple(range(40)))

    def arrange(self, steps):
        return chord([each.set(queue="other") for each in steps[:-1]], steps[-1])


class NestedCanvas(Canvas):
    """A chain within a group, a step that replaces itself, and one group after another."""

    parents = ((), (0,), (0,), (2,), (0,), (1, 3, 4), (1, 3, 4), (5, 6))

    def arrange(self, steps):
        replaced = stand_in.s(**steps[4].kwargs).set(task_id=steps[4].id)
        return chain(steps[0], group(steps[1], steps[2] | steps[3], replaced), group(steps[5:7]), steps[7])
