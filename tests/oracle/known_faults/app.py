"""Our faults in sending, routing, settings, results and the members of an app."""

FAULTS = {
    "Task._get_app is a classmethod in Celery; ours is not.": {
        "apps.task_class_knows_its_app": "store broker eager",
    },
    "Celery raises ImportError for a missing settings module; we raise ImproperlyConfigured.": {
        "apps.settings_from_a_missing_module": "store broker eager",
    },
    "Celery honours task_store_eager_result; we refuse it.": {
        "apps.eager_result_can_be_stored": "store broker eager",
    },
    "Celery raises SerializerNotInstalled; we raise UnknownEncoding.": {
        "calling.unknown_serializer": "store broker eager",
    },
    "Celery reads a naive eta or expiry as UTC; we read it in the app's zone.": {
        "calling.naive_eta_is_utc": "store broker",
        "calling.naive_expiry_is_utc": "store broker",
    },
    "Celery sends steps, callbacks and retries through the task's apply_async; we skip it.": {
        "calling.own_apply_async_sees_steps": "store broker",
        "calling.own_apply_async_sees_members_and_body": "store broker",
        "calling.own_apply_async_sees_a_callback": "store broker eager",
        "calling.own_apply_async_sees_a_retry": "store broker",
        "calling.own_apply_async_sees_a_replacement": "store broker eager",
    },
    "Celery sends everything through the app's send_task; we skip it.": {
        "calling.own_send_task_sees_delay": "store broker",
        "calling.own_send_task_sees_steps": "store broker",
        "calling.own_send_task_sees_members_and_body": "store broker",
        "calling.own_send_task_sees_a_callback": "store broker",
        "calling.own_send_task_sees_a_retry": "store broker",
    },
    "Celery remembers a revoke of an id not yet sent; we run the call.": {
        "calling.revoked_before_it_is_sent": "store",
    },
    "Celery marks a delayed call REVOKED when it is revoked; ours stays PENDING.": {
        "calling.revoked_while_delayed": "broker",
    },
    "Celery has revoke_by_stamped_headers; we do not.": {
        "calling.revoked_by_its_stamp": "store broker",
    },
    "Celery's add_periodic_task keeps the schedule as given; we wrap it and add subtask_type.": {
        "periodic.added_entry": "store broker eager",
    },
    "The children of an unknown result are None in Celery; ours are [].": {
        "results.of_an_unknown_id": "store broker eager",
    },
    "A pickled eager result keeps its value in Celery; ours loses it.": {
        "results.pickled": "eager",
    },
    "Celery's results have as_list; ours do not.": {
        "results.as_a_list": "store broker eager",
    },
    "Celery shows an ignored task's failure as PENDING; we show FAILURE.": {
        "results.ignored_failure": "store",
    },
    "Eager Celery honours store_errors_even_if_ignored; we store nothing.": {
        "results.errors_kept_though_ignored": "eager",
    },
    "Celery makes an EagerResult with no id; we raise.": {
        "results.eager_result_with_no_id": "store broker eager",
    },
    "Celery's join with a callback returns []; ours returns the values.": {
        "results.group_joined_with_a_callback": "store broker eager",
    },
    "Celery has app.backend, task.backend and app.oid; we do not.": {
        "results.backend_reads_a_result": "store broker eager",
        "results.backend_reads_a_state": "store broker eager",
        "results.backend_stores_a_result": "store broker eager",
        "results.backend_marks_a_failure": "store broker eager",
        "results.backend_allows_chords": "store broker eager",
        "results.backend_of_a_task_and_a_handle": "store broker eager",
        "results.app_has_an_oid": "store broker eager",
    },
    "Celery has app.connection and its aliases; we do not.": {
        "results.connection_as_a_health_check": "store broker eager",
        "results.connection_gives_the_depth_of_a_queue": "store broker eager",
        "results.connection_passed_to_a_call": "store broker eager",
        "results.producer_passed_to_a_call": "store broker eager",
    },
}
