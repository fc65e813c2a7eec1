"""Ids, parents, result trees and stamps."""

from importlib import import_module

from tests.oracle.app import MODE, add, app, chain, chord, group, lib, note, read_request, step
from tests.oracle.observe import ending, run, settled, tree, value

StampingVisitor = import_module(f"{MODE.library}.canvas").StampingVisitor


def kin(label, does="return", **more):
    return step(label, does, shows=["root_id", "parent_id"], **more)


def stamped(label, does="return", **more):
    return step(label, does, shows=["stamps"], **more)


def sent_tree(workflow):
    return tree(settled(workflow.delay()))


def frozen_tree(workflow):
    frozen = workflow.freeze()
    return tree(frozen), sent_tree(workflow)


def lone_task_is_its_own_root():
    return run(kin("a"))


def parents_in_a_chain():
    return run(kin("a") | kin("b") | kin("c"))


def parents_in_a_group():
    return run(group(kin("a"), kin("b")))


def parents_in_a_group_after_a_step():
    return run(kin("a") | group(kin("b"), kin("c")))


def parents_in_a_chord():
    return run(chord([kin("a")], kin("body")))


def parents_in_a_chord_after_a_step():
    return run(kin("a") | chord([kin("b")], kin("body")) | kin("c"))


def parent_of_a_callback():
    return run(kin("a"), link=kin("b"))


def parent_of_an_errback():
    return run(kin("a", "fail"), link_error=kin("b").set(immutable=True))


def parents_across_a_retry():
    return run(kin("a") | kin("b", "retry"))


def parents_of_a_replacement():
    return run(kin("a") | kin("b", into=kin("c") | kin("d")))


@app.task(bind=True)
def spawn(self, **options):
    note("spawn", self.request.id)
    kin("child").apply_async(**options)


def parent_of_a_task_sent_by_a_task():
    return run(kin("a") | spawn.si())


def children_list_what_a_task_sent():
    return [tree(child) for child in settled(spawn.delay()).children]


def children_leave_out_what_asks_to_be():
    return settled(spawn.delay(add_to_parent=False)).children


def children_list_callbacks():
    return [tree(child) for child in settled(step("a").apply_async(link=step("b"))).children]


def collect_walks_the_children():
    return [(tree(result), got) for result, got in settled(spawn.delay()).collect()]


def group_id_and_index():
    result = group(step(label, shows=["group", "group_index"]) for label in "ab").delay()
    return settled(result).id


def header_knows_its_body():
    return run(chord([has_body.s(), has_body.s()], step("body")))


@app.task(bind=True)
def has_body(self):
    return self.request.chord and self.request.chord["task"]


@app.task(bind=True)
def look_ahead(self, *_):
    request = self.request
    note(
        [
            [each["task"] for each in part or ()]
            for part in (request.chain, request.callbacks, request.errbacks)
        ]
    )


def request_lists_the_rest_of_the_chain():
    return run(look_ahead.s() | step("b") | add.si(1, 1))


def request_lists_callbacks_and_errbacks():
    return run(look_ahead.s(), link=step("b"), link_error=add.si(1, 1))


def tree_of_a_chain():
    return sent_tree(step("a") | step("b") | step("c"))


def tree_of_a_group():
    return sent_tree(group(step("a"), step("b")))


def tree_of_a_chord():
    return sent_tree(chord([step("a"), step("b")], step("body")))


def tree_of_a_step_then_a_group():
    return sent_tree(step("a") | group(step("b"), step("c")))


def tree_of_a_group_amid_a_chain():
    return sent_tree(step("a") | group(step("b"), step("c")) | step("d") | step("e"))


def tree_of_a_group_of_chains():
    return sent_tree(group(step("a") | step("b"), step("c") | step("d")))


def tree_of_a_chord_whose_body_is_a_chain():
    return sent_tree(chord([step("a"), step("b")], step("c") | step("d")))


def tree_of_nested_chords():
    return sent_tree(chord([chord([step("a"), step("b")], step("c")), step("d")], step("e")))


def frozen_step():
    return frozen_tree(step("a"))


def frozen_chain():
    return frozen_tree(step("a") | step("b"))


def frozen_group():
    return frozen_tree(group(step("a"), step("b")))


def frozen_chord():
    return frozen_tree(chord([step("a"), step("b")], step("body")))


def frozen_group_amid_a_chain():
    return frozen_tree(step("a") | group(step("b"), step("c")) | step("d"))


def frozen_group_of_chains():
    return frozen_tree(group(step("a") | step("b"), step("c")))


def freezing_twice_keeps_the_id():
    call = step("a")
    return call.freeze().id == call.freeze().id == call.id


def step_frozen_before_it_joins_a_chain():
    first = step("a")
    frozen = first.freeze()
    run(chain(first, step("b")))
    return frozen.id


def task_id_names_the_end_of_a_chain():
    task_id = lib.uuid()
    return task_id, settled((step("a") | step("b")).apply_async(task_id=task_id)).id


def task_id_names_a_group():
    task_id = lib.uuid()
    return task_id, settled(group(step("a"), step("b")).apply_async(task_id=task_id)).id


def task_id_names_the_body_of_a_chord():
    task_id = lib.uuid()
    return task_id, settled(chord([step("a"), step("b")], step("c")).apply_async(task_id=task_id)).id


def values_of_earlier_steps():
    result = settled((add.s(1, 1) | add.s(1) | add.s(1)).delay())
    return ending(result.parent), ending(result.parent.parent)


def stamp_on_a_task():
    return run_stamped(stamped("a"))


def stamp_names():
    call = read_request.s("stamped_headers")
    call.stamp(order=7, shop="x")
    return sorted(value(call.delay()))


def run_stamped(workflow, **stamps):
    workflow.stamp(**stamps or {"order": 7})
    return run(workflow)


def stamp_on_a_chain():
    return run_stamped(stamped("a") | stamped("b"))


def stamp_on_a_group():
    return run_stamped(group(stamped("a"), stamped("b")))


def stamp_on_a_chord():
    return run_stamped(chord([stamped("a"), stamped("b")], stamped("body")))


def stamp_reaches_a_callback():
    call = stamped("a")
    call.link(stamped("b"))
    return run_stamped(call)


def stamp_reaches_an_errback():
    return run_stamped(stamped("a", "fail").on_error(stamped("b").set(immutable=True)))


def stamp_survives_a_retry():
    return run_stamped(stamped("a", "retry"))


def stamp_reaches_a_replacement():
    return run_stamped(stamped("a", into=stamped("b") | stamped("c")))


def stamp_that_is_a_list():
    return run_stamped(stamped("a"), order=[1, 2])


def inner_and_outer_stamps_of_one_name():
    inner = stamped("a")
    inner.stamp(order="inner")
    return run_stamped(inner | stamped("b"), order="outer")


def appended_stamps():
    call = stamped("a")
    call.stamp(order=1)
    return run_stamped(call, order=2, append_stamps=True)


class Labeller(StampingVisitor):
    def on_signature(self, sig, **headers):
        return {"label": sig.kwargs["label"]}


def visitor_stamps_each_step():
    return run_stamped(stamped("a") | group(stamped("b"), stamped("c")), visitor=Labeller())


class Tourist(StampingVisitor):
    def __init__(self):
        self.seen = []

    def on_signature(self, sig, **headers):
        return self.seen.append(sig.kwargs["label"]) or {}

    def on_group_start(self, group, **headers):
        return self.seen.append("group") or {}

    def on_chain_start(self, chain, **headers):
        return self.seen.append("chain") or {}

    def on_chord_body(self, chord, **headers):
        return self.seen.append("chord body") or {}

    def on_callback(self, callback, **headers):
        return self.seen.append("callback") or {}


def order_of_a_visit():
    visitor = Tourist()
    chord([step("a") | step("b"), step("c").set(link=[step("d")])], step("e")).stamp(visitor)
    return visitor.seen
