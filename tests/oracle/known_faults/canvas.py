"""Our faults in workflows, callbacks, errbacks, stamps and result trees."""

FAULTS = {
    "Celery publishes what follows a task before task_postrun; we do after.": {
        "hooks.next_step_is_published_before_postrun": "broker",
        "hooks.callback_is_published_before_postrun": "broker",
        "hooks.body_is_published_before_postrun": "broker",
    },
}
