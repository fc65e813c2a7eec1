"""Defining tasks, settings, and eager mode as test suites use it."""

from types import SimpleNamespace
from unittest import mock

from tests.oracle.app import REDIS, add, app, errors, lib, new_app, note
from tests.oracle.observe import raised, refuses, status


def double(x):
    """Doubles it."""
    return 2 * x


def halve(x):
    return 1 / x


def default_name():
    return new_app().task(double).name


def name_in_the_main_module():
    return new_app("shop").gen_task_name("pay", "__main__")


def own_naming_rule():
    class Short(lib.Celery):
        def gen_task_name(self, name, module):
            return name.upper()

    return Short(set_as_current=False).task(double).name


def task_looks_like_its_function():
    task = new_app().task(double)
    return task.__name__, task.__doc__, task.__wrapped__(2)


def two_functions_with_one_name():
    scratch = new_app()
    scratch.finalize()  # before that, Celery keeps whichever is used first
    scratch.task(name="twice", shared=False)(double)
    return scratch.task(name="twice", shared=False)(halve)(4)


def defaults_of_a_task():
    names = "max_retries default_retry_delay rate_limit time_limit ignore_result track_started serializer"
    return [getattr(add, name) for name in names.split()]


def unknown_option_is_an_attribute():
    return new_app().task(colour="red", shared=False)(double).colour


def misspelt_option():
    return new_app().task(rate_limt="1/m", shared=False)(double).rate_limit


def options_that_only_chervil_has():
    task = new_app().task(timeout=1, unique_key="k", shared=False)(double)
    return task.time_limit


def settings_are_defaults_of_tasks():
    scratch = new_app(task_time_limit=9, task_ignore_result=True, task_default_rate_limit="1/s")
    task = scratch.task(halve, shared=False)
    return task.ignore_result, task.rate_limit


@app.task(name="annotated", bind=True, default_retry_delay=0)
def annotated(self):
    note(self.colour)
    raise self.retry(exc=ValueError("boom"))


def annotations_change_a_task():
    return status(annotated.delay())


def annotation_for_every_task():
    return new_app(task_annotations={"*": {"rate_limit": "5/s"}}).task(halve, shared=False).rate_limit


def base_class_for_the_app():
    class Base(lib.Task):
        colour = "blue"

    return lib.Celery(task_cls=Base, set_as_current=False).task(halve, shared=False).colour


def task_class_knows_its_app():
    return type(app.tasks["add"])._get_app() is app, add.app is app


@lib.shared_task
def shared(x):
    return x + 1


def shared_task_joins_every_app():
    return shared.name in new_app().tasks, status(shared.delay(1))


def registry():
    return "add" in app.tasks, app.tasks["add"].name, raised(lambda: app.tasks["nothing"])


def current_app_is_the_default():
    return lib.current_app.main


def default_settings():
    names = "task_default_queue task_serializer accept_content enable_utc task_always_eager result_expires"
    return [new_app().conf[name] for name in names.split()]


def settings_by_key_and_attribute():
    conf = new_app(task_default_queue="a").conf
    conf["task_time_limit"] = 5
    return (
        conf["task_default_queue"],
        conf.task_time_limit,
        conf.get("nothing", 1),
        raised(lambda: conf.nothing),
    )


def own_settings_are_kept():
    return new_app(shop_name="x").conf.shop_name


def configured(source, **options):
    scratch = new_app()
    scratch.config_from_object(source, **options)
    return scratch.conf


def settings_from_a_dict():
    return configured({"task_default_queue": "a"}).task_default_queue


def settings_in_a_namespace():
    return configured(SimpleNamespace(CELERY_TASK_TIME_LIMIT=5), namespace="CELERY").task_time_limit


def settings_with_old_names():
    return configured(SimpleNamespace(CELERY_ALWAYS_EAGER=True, CELERYD_CONCURRENCY=3)).worker_concurrency


def settings_from_a_missing_module():
    return refuses(ModuleNotFoundError, lambda: configured("no_such_settings").task_default_queue)


def eager_setting_given_as_text():
    scratch = new_app(task_always_eager="False", broker_url=REDIS)
    return type(scratch.task(halve, shared=False).apply_async((1,), queue="unserved")).__name__


def app_signals_on_configure_and_finalize():
    scratch = new_app()
    scratch.on_after_configure.connect(lambda **_: note("configured"), weak=False)
    scratch.on_after_finalize.connect(lambda **_: note("finalized"), weak=False)
    scratch.finalize()
    return scratch.conf.task_default_queue


def timezone_of_the_app():
    return str(app.timezone), app.now().utcoffset().total_seconds()


def eager_task(function, **settings):
    return new_app(task_always_eager=True, **settings).task(function, shared=False)


def eager_failure_is_kept():
    return eager_task(halve).delay(0).state


def eager_failure_propagates():
    return raised(eager_task(halve, task_eager_propagates=True).delay, 0)


def eager_retry_when_failures_propagate():
    def once_more():
        note("run")
        return "second" if task.request.retries else task.retry(countdown=0)

    task = eager_task(once_more, task_eager_propagates=True)
    return task.delay().get()


def eager_result_can_be_stored():
    task = eager_task(halve, task_store_eager_result=True, result_backend=REDIS)
    return task.AsyncResult(task.delay(2).id).result


def retry_can_be_mocked():
    with mock.patch.object(annotated, "retry", side_effect=errors.Retry()) as retry:
        return raised(annotated), retry.call_args.kwargs


def delay_goes_through_a_mocked_apply_async():
    with mock.patch.object(add, "apply_async") as apply_async:
        add.delay(1, y=2)
    return apply_async.call_args.args, apply_async.call_args.kwargs


def run_can_be_mocked():
    with mock.patch.object(add, "run", return_value="mocked"):
        return add(1, 2), add.apply((1, 2)).get()


def family_of_errors():
    kinds = (errors.Retry, errors.Ignore, errors.Reject, errors.MaxRetriesExceededError, errors.TimeoutError)
    return [(issubclass(kind, errors.CeleryError), issubclass(kind, errors.TaskPredicate)) for kind in kinds]
