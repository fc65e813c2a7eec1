"""The command that shows a workflow."""

from __future__ import annotations

import math
from graphlib import TopologicalSorter

import click
from rich.text import Text

from chervil.admin.cli import output
from chervil.admin.cli.options import AppSource, json_option
from chervil.operations.workflows import Step, no_such_workflow, waits_of, workflow_steps

_MOST_PARENTS = 3


@click.command()
@click.argument("workflow_id", metavar="ID")
@json_option
@click.pass_obj
def workflow(source: AppSource, /, workflow_id: str, as_json: bool) -> None:
    """Show a workflow's counts, failures and steps. It also takes the id of any step."""
    app = source.app_for_operating()
    found = workflow_steps(app, workflow_id, math.inf)
    if not found.steps:
        raise click.ClickException(no_such_workflow(app, workflow_id))
    if as_json:
        return output.print_json(found)
    counts = (output.in_state(f"{count:,} {state}", state) for state, count in found.counts.items())
    output.print_trimmed(Text(", ").join(counts))
    if found.failures:
        output.print_trimmed(Text("\nWhere it failed", "bold"))
        output.show(output.jobs(found.failures), "")
    if waits := [(job.id, job.name, why) for job, why in waits_of(app, found)]:
        output.print_trimmed(Text("\nWhere it waits", "bold"))
        output.show(output.table(["id", "+name", "+why"], waits), "")
    by_id = {step.id: step for step in found.steps}
    order = TopologicalSorter({step.id: [edge.parent for edge in step.parents] for step in found.steps})
    steps = [by_id[step_id] for step_id in order.static_order() if step_id in by_id]
    numbers = {step.id: str(number) for number, step in enumerate(steps, 1)}

    def row(step: Step) -> list[object]:
        after = [numbers.get(edge.parent, edge.parent) for edge in step.parents]
        after[_MOST_PARENTS:] = [f"{len(after) - _MOST_PARENTS:,} more"] if len(after) > _MOST_PARENTS else []
        name = step.name if step.count == 1 else f"{step.name}, and {step.count - 1:,} like it"
        state = output.cell("never ran", "dim") if step.never_ran else output.in_state(step.state, step.state)
        return [numbers[step.id], step.id, name, state, ", ".join(after)]

    output.print_trimmed(Text("\nSteps", "bold"))
    return output.show(output.table([">#", "id", "+name", "state", "+after"], map(row, steps)), "")
