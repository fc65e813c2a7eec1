"""Result handles, result sets, the backend and connections."""

import pickle

from tests.oracle.app import add, app, group, lib, results, states, step
from tests.oracle.observe import raised, refuses, settled, status, tree, value


def flags(result):
    return result.state, result.status, result.ready(), result.successful(), result.failed()


def of_a_success():
    result = settled(add.delay(1, 2))
    return flags(result), result.result, result.info, result.traceback


def of_a_failure():
    result = settled(step("a", "fail").delay())
    return flags(result), result.result, raised(result.get, timeout=5), raised(result.maybe_throw)


def of_an_unknown_id():
    result = app.AsyncResult(lib.uuid())
    return flags(result), result.result, result.date_done, result.children


def get_times_out():
    return raised(app.AsyncResult(lib.uuid()).get, timeout=0.01, interval=0.01)


def get_twice():
    result = add.delay(1, 2)
    return value(result), value(result)


def get_with_a_callback():
    seen = []
    add.delay(1, 2).get(timeout=30, callback=lambda *given: seen.append(given))
    return seen


def found_by_id():
    task_id = settled(add.delay(1, 2)).id
    return (
        status(app.AsyncResult(task_id)),
        status(results.AsyncResult(task_id)),
        add.AsyncResult(task_id).state,
    )


def equal_by_id():
    result = app.AsyncResult("one")
    return result == app.AsyncResult("one"), result == "one", len({result, app.AsyncResult("one")})


def text_forms():
    return str(app.AsyncResult("one")), repr(app.AsyncResult("one")), app.AsyncResult("one").task_id


def id_is_required():
    return refuses(ValueError, app.AsyncResult, None)


def date_done_is_aware():
    done = settled(add.delay(1, 2)).date_done
    return done and done.tzinfo is not None


def forgotten():
    result = settled(add.delay(1, 2))
    result.forget()
    return app.AsyncResult(result.id).state


def pickled():
    return status(pickle.loads(pickle.dumps(add.delay(1, 2))))


def as_a_tuple():
    result = settled((step("a") | step("b")).delay())
    return result.as_tuple(), tree(results.result_from_tuple(result.as_tuple(), app))


def as_a_list():
    return settled((step("a") | step("b")).delay()).as_list()


@app.task(ignore_result=True)
def unkept(fails=False):
    return 1 / (not fails)


@app.task(ignore_result=True, store_errors_even_if_ignored=True)
def only_errors():
    raise ValueError("boom")


def ignored_by_the_task():
    result = settled(unkept.delay())
    return result.state, result.get(timeout=1)


def ignored_by_the_call():
    return status(add.apply_async((1, 2), ignore_result=True))


def kept_by_the_call():
    return status(unkept.apply_async(ignore_result=False))


def ignored_failure():
    return status(unkept.delay(fails=True))[0]


def errors_kept_though_ignored():
    return status(app.AsyncResult(only_errors.delay().id))


def eager_result_by_hand():
    result = results.EagerResult("one", 5, states.SUCCESS)
    return flags(result), result.get()


def eager_result_with_no_id():
    result = results.EagerResult(None, None, states.REJECTED)
    return result.id, result.state


def apply_keeps_the_error():
    result = step("a", "fail").apply()
    return flags(result), type(result).__name__, result.get(propagate=False)


def apply_can_throw():
    return raised(step("a", "fail").apply, throw=True)


def pair(second="return"):
    return settled(group(step("a"), step("b", second)).delay())


def group_that_succeeded():
    result = pair()
    return result.ready(), result.successful(), result.failed(), result.waiting(), result.completed_count()


def group_that_partly_failed():
    result = pair("fail")
    return result.ready(), result.successful(), result.failed(), result.completed_count()


def group_is_a_sequence():
    result = pair()
    return len(result), result[0].id, [each.id for each in result], [each.id for each in result.children]


def group_joined():
    return pair().join(timeout=5)


def group_joined_with_a_callback():
    seen = []
    returned = pair().join(timeout=5, callback=lambda *given: seen.append(given))
    return returned, seen


def group_saved_and_restored():
    result = pair()
    result.save()
    return tree(app.GroupResult.restore(result.id))


def group_deleted():
    result = pair()
    result.save()
    result.delete()
    return app.GroupResult.restore(result.id)


def group_never_saved():
    return app.GroupResult.restore(lib.uuid())


def set_built_by_hand():
    members = results.ResultSet([add.delay(1, 1)])
    members.add(add.delay(2, 2))
    members.add(members[0])
    return settled(members).join(timeout=5)


def order_of_states():
    ranked = [states.state(name) for name in ("PENDING", "STARTED", "CUSTOM", "FAILURE", "SUCCESS")]
    return [each < states.state("FAILURE") for each in ranked], states.READY_STATES, states.PROPAGATE_STATES


def backend_reads_a_result():
    meta = app.backend.get_task_meta(settled(add.delay(1, 2)).id)
    return meta["status"], meta["result"]


def backend_reads_a_state():
    return app.backend.get_state(settled(add.delay(1, 2)).id), app.backend.get_state(lib.uuid())


def backend_stores_a_result():
    task_id = lib.uuid()
    app.backend.store_result(task_id, 5, states.SUCCESS)
    return status(app.AsyncResult(task_id))


def backend_marks_a_failure():
    task_id = lib.uuid()
    app.backend.mark_as_failure(task_id, ValueError("boom"))
    return status(app.AsyncResult(task_id))


def backend_allows_chords():
    return app.backend.ensure_chords_allowed()


def backend_of_a_task_and_a_handle():
    task_id = settled(add.delay(1, 2)).id
    return add.backend.get_result(task_id), results.AsyncResult(task_id, backend=app.backend).state


def app_has_an_oid():
    return app.oid == app.oid, type(app.oid).__name__


def connection_as_a_health_check():
    with app.connection() as connection:
        connection.ensure_connection(max_retries=1)
        return connection.connected


def connection_gives_the_depth_of_a_queue():
    sent = add.apply_async((1, 2), queue="counted")
    with app.connection_or_acquire() as connection:
        depth = connection.default_channel.queue_declare("counted").message_count
        connection.default_channel.queue_purge("counted")
    return depth, sent.state


def connection_passed_to_a_call():
    with app.connection_for_write() as connection:
        return value(add.apply_async((1, 2), connection=connection))


def producer_passed_to_a_call():
    with app.producer_or_acquire() as producer:
        return value(add.apply_async((1, 2), producer=producer))
