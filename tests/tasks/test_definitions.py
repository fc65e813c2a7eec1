"""Mistakes in defining tasks are reported."""

import functools
import sys
import warnings

import pytest
from click.testing import CliRunner

from chervil import Celery, Chervil, Task
from chervil.admin.cli import main
from chervil.exceptions import CeleryWarning, DuplicateTaskNameWarning, InvalidOption


def double(x):
    return 2 * x


def halve(x):
    return x / 2


@pytest.mark.parametrize(("kind", "value"), [(Celery, 8), (Chervil, 2)])
def test_two_functions_with_one_name_are_reported(kind, value):
    app = kind(set_as_current=False)
    app.task(double, name="twice")
    with pytest.warns(DuplicateTaskNameWarning, match="'twice' is given to both double .* and halve"):
        app.task(halve, name="twice")
    assert app.tasks["twice"](4) == value
    assert len([text for text in app.tasks.warnings if "'twice'" in text]) == 1


def test_a_decorator_that_hides_names_is_reported(app):
    def logged(function):
        def wrapper(x):
            return function(x)

        return wrapper

    app.task(logged(double))
    with pytest.warns(DuplicateTaskNameWarning):
        app.task(logged(halve))


def test_one_definition_may_be_registered_twice(app):
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            app.task(functools.wraps(double)(lambda x: double(x)))
            app.task(halve, bind=False, pydantic=True)


@pytest.mark.parametrize(
    ("option", "advice"), [("timeout", "time_limit"), ("unique_key", "apply_async"), ("delay", "countdown")]
)
def test_an_option_of_a_call_is_refused(app, option, advice):
    with pytest.raises(InvalidOption, match=f"{option} is not an option of a task.*{advice}"):
        app.task(double, **{option: 1})
    assert not [name for name in app.tasks if name.endswith(".double")]


def test_a_near_miss_is_reported(app):
    with pytest.warns(CeleryWarning, match="rate_limt of .*double .* Did you mean rate_limit"):
        app.task(double, rate_limt="1/m")


def test_other_names_are_attributes(app):
    class Fetching(Task):
        timeout = 5

    with warnings.catch_warnings(action="error"):
        task = app.task(double, base=Fetching, timeout=9, colour="red", once={}, on_failure=print)
    assert (task.timeout, task.colour) == (9, "red")


def test_doctor_shows_what_was_reported(tmp_path):
    with Chervil(store=f"sqlite:///{tmp_path}/jobs.db") as app:
        app.counts()
        with pytest.warns(CeleryWarning):
            app.task(double, max_retry=1)
        assert "Did you mean max_retries?" in CliRunner().invoke(main, ["doctor"], obj=app).output


def test_an_annotation_that_is_not_imported_is_never_evaluated(app):
    # Python 3.14 evaluates annotations when they are asked for, and earlier versions need the quotes.
    quote = "" if sys.version_info >= (3, 14) else '"'
    scope = {"__name__": "shop"}
    exec(f"def ship(order: {quote}Order{quote}): ...", scope)
    ship = app.task(scope["ship"])
    assert ship.delay(1).state == "PENDING"
    with pytest.raises(TypeError, match="order"):
        ship.delay()
