"""Our faults in sending, routing, settings, results and the members of an app."""

FAULTS = {
    "Celery keeps results for an app with a backend and no broker; we raise.": {
        "apps.eager_result_can_be_stored": "store broker eager",
    },
    "Celery raises ImportError for a missing settings module; we raise ImproperlyConfigured.": {
        "apps.settings_from_a_missing_module": "store broker eager",
    },
    "Celery raises SerializerNotInstalled; we raise UnknownEncoding.": {
        "calling.unknown_serializer": "store broker eager",
    },
    "Celery marks a delayed call REVOKED when it is revoked; ours stays PENDING.": {
        "calling.revoked_while_delayed": "broker",
    },
    "Eager Celery honours store_errors_even_if_ignored; we store nothing.": {
        "results.errors_kept_though_ignored": "eager",
    },
}
