"""Each member of Celery's classes, and each parameter of their methods, works or is refused by name."""

import dis
import inspect
import re
from types import SimpleNamespace

import celery
import pytest

import chervil
from chervil.client.options import CallOptions, PublishOptions
from chervil.exceptions import ImproperlyConfigured, InvalidOption
from chervil.utils.unsupported import MEMBERS, Unsupported

# Parameters that are accepted and not read, by name, with the reason why that changes nothing.
CHANGES_NOTHING = {
    **dict.fromkeys(PublishOptions.__optional_keys__, "Every send is confirmed, on the app's connections."),
    **dict.fromkeys(("connection", "channel", "pool"), "An app has one set of connections."),
    **dict.fromkeys(("connect_timeout", "heartbeat"), "store_timeout bounds every call."),
    "transport_options": "A connection only checks and counts, with broker_transport_options.",
    "no_ack": "Reading a result never uses it up.",
    "follow_parents": "A step that does not run has its parent's failure as its own result.",
    "intermediate": "collect() waits for each result, so none is incomplete.",
    "task_name": "Celery does not read it either.",
    "safe": "No job is ever scheduled in a worker, so there are no arguments to hide.",
    "auto": "An app can be used before it is finalized.",
    **dict.fromkeys(("logfile", "loglevel"), "Celery only copies them to the request."),
}
# Methods that do nothing with their parameters, in Celery too.
HOOKS = {"before_start", "on_success", "on_retry", "on_failure", "after_return", "shadow_name", "on_bound"}
IDLE = {("EagerResult", "revoke"), *(("Task", hook) for hook in HOOKS)}
# Parameters that arrive in `**options`, beyond the options of a call, and are read there.
READ_FROM_OPTIONS = {
    "apply": {"retries", "throw"},
    "__init__": {"args", "kwargs"},  # a chord's
}
# The arguments without which a method cannot be called.
REQUIRED = {"send_task": ("add",), "add_consumer": ("queue",), "Signature": ("add",)}
# Celery's parameter and ours, where they differ at one position.
EITHER_IN_ONE_PLACE = {
    *(("backend", "app"), ("connection", "queues"), ("name", "app"), ("task_name", "parent")),
    ("hostname", "url"),  # which are the same thing
    ("disable_sync_subtasks", "interval"),  # of a result that has ended, for which neither matters
}


def add(x=0, y=0):
    return x + y


def specimens(lib, **where):
    app = lib.Celery("surface", set_as_current=False, **where)
    task = app.task(add, name="add", shared=False)
    return {
        "Celery": app,
        "Task": app.tasks[task.name],
        "Context": task.request,
        "Signature": task.s(),
        "chain": lib.chain(task.s(), task.s()),
        "group": lib.group(task.s(), task.s()),
        "chord": lib.chord([task.s()], task.s()),
        "chunks": task.chunks([(1,)], 1),
        "xmap": task.map([1]),
        "xstarmap": task.starmap([(1,)]),
        "AsyncResult": app.AsyncResult("id"),
        "EagerResult": task.apply(),
        "ResultSet": app.ResultSet([]),
        "GroupResult": app.GroupResult("group", []),
        "Control": app.control,
        "Inspect": app.control.inspect(),
    }


THEIRS = specimens(celery, broker="memory://", backend="cache+memory://")


@pytest.fixture
def ours():
    made = specimens(chervil, store="sqlite:///:memory:", result_needs_backend=False)
    with made["Celery"]:
        yield made


def members(kind):
    return [name for name in dir(THEIRS[kind]) if not name.startswith("_")]


def their_parameters(kind):
    """Yields each method's name with the parameters that can be given by name."""
    for name in ["__init__", *members(kind)]:
        member = inspect.getattr_static(THEIRS[kind], name)
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            parameters = inspect.signature(getattr(THEIRS[kind], name)).parameters.values()
            yield name, [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def reads(method, name):
    loads = (each for each in dis.get_instructions(method) if each.opname.startswith("LOAD_"))
    local = [
        each.argval for each in loads if any(word in each.opname for word in ("FAST", "DEREF", "CLOSURE"))
    ]
    return any(name in (each if isinstance(each, tuple) else (each,)) for each in local)


def problem_with(specimen, method_name, name):
    """Says why a parameter of Celery's neither works nor is refused, or returns None."""
    method = getattr(specimen, method_name)
    parameters = inspect.signature(method).parameters
    if name in parameters and parameters[name].kind is not inspect.Parameter.VAR_KEYWORD:
        return None if reads(method, name) or name in CHANGES_NOTHING else "is not read"
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return "is not accepted"
    if name in {*CallOptions.__optional_keys__, *READ_FROM_OPTIONS.get(method_name, ())}:
        return None
    call = type(specimen) if method_name == "__init__" else method
    try:
        call(*REQUIRED.get(call.__name__, ()), **{name: "given"})
    except (InvalidOption, ImproperlyConfigured) as error:
        advises = name in str(error) and re.search("Use |use |Leave it out", str(error))
        return None if advises else f"is refused with no advice: {error}"
    except Exception as error:
        return f"raises {error!r}"
    return None if name in CHANGES_NOTHING else "is ignored"


@pytest.mark.parametrize("kind", THEIRS)
def test_each_member_works_or_is_refused_by_name(ours, kind):
    problems = {}
    for name in members(kind):
        try:
            found = getattr(ours[kind], name)
        except Unsupported as error:
            if f".{name}. Use " not in str(error):
                problems[name] = "is refused with no advice"
        except AttributeError:
            problems[name] = "is missing"
        else:
            if inspect.isfunction(inspect.getattr_static(THEIRS[kind], name)) and not callable(found):
                problems[name] = "is not a method"
    assert problems == {}


@pytest.mark.filterwarnings("ignore:There is no call option")
@pytest.mark.parametrize("kind", THEIRS)
def test_each_parameter_works_or_is_refused_by_name(ours, kind):
    problems = {
        f"{method}({name})": problem
        for method, names in their_parameters(kind)
        if hasattr(ours[kind], method) and (kind, method) not in IDLE
        for name in names
        if (problem := problem_with(ours[kind], method, name))
    }
    assert problems == {}


@pytest.mark.parametrize("kind", THEIRS)
def test_no_position_has_another_meaning(ours, kind):
    moved = {}
    for method, names in their_parameters(kind):
        if hasattr(ours[kind], method):
            parameters = inspect.signature(getattr(ours[kind], method)).parameters.values()
            positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
            pairs = set(zip(names, positional, strict=False)) - EITHER_IN_ONE_PLACE
            moved |= {f"{method}({theirs})": own for theirs, own in pairs if theirs != own}
    assert moved == {}


def test_the_check_finds_a_parameter_that_is_ignored():
    specimen = SimpleNamespace(named=lambda colour=None: None, loose=lambda **options: None)
    assert problem_with(specimen, "named", "colour") == "is not read"
    assert problem_with(specimen, "loose", "colour") == "is ignored"
    assert problem_with(specimen, "named", "size") == "is not accepted"


def test_only_members_that_celery_has_are_refused():
    for kind in MEMBERS.keys() & THEIRS.keys():
        known = {*members(kind), *(members("chain") if kind == "Signature" else ())}
        assert {name for names in MEMBERS[kind] for name in names.split()} <= known
