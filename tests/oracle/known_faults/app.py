"""Our faults in sending, routing, settings, results and the members of an app."""

FAULTS = {
    "Celery keeps results for an app with a backend and no broker; we raise.": {
        "apps.eager_result_can_be_stored": "store broker eager",
    },
    "Task._get_app is a classmethod in Celery; ours is not.": {
        "apps.task_class_knows_its_app": "store broker eager",
    },
    "Celery raises ImportError for a missing settings module; we raise ImproperlyConfigured.": {
        "apps.settings_from_a_missing_module": "store broker eager",
    },
    "Celery raises SerializerNotInstalled; we raise UnknownEncoding.": {
        "calling.unknown_serializer": "store broker eager",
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
    "Celery marks a delayed call REVOKED when it is revoked; ours stays PENDING.": {
        "calling.revoked_while_delayed": "broker",
    },
    "Eager Celery honours store_errors_even_if_ignored; we store nothing.": {
        "results.errors_kept_though_ignored": "eager",
    },
}
