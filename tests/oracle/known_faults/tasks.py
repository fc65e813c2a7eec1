"""Our faults in execution, retries, hooks, signals and the request."""

FAULTS = {
    "Celery refuses a soft limit above the hard one; we send the call.": {
        "calling.soft_limit_above_the_hard_one": "store broker eager",
    },
    "Celery's delivery_info always has priority, exchange and routing_key; ours lacks them.": {
        "calling.priority_reaches_the_request": "eager",
        "retries.keeps_its_queue_and_priority": "eager",
        "running.request_delivery_info": "store broker eager",
        "running.request_of_apply": "store broker eager",
    },
    "Celery gives after_return no einfo after a failure; we give one.": {
        "hooks.hooks_of_a_failure": "store broker eager",
        "hooks.before_start_can_veto": "store broker eager",
        "hooks.signals_among_hooks_of_a_failure": "store broker eager",
    },
    "Celery's einfo in on_retry is of the Retry; ours is of its cause.": {
        "hooks.hooks_of_a_retry": "store broker eager",
    },
    "Celery sends task_failure after Reject(requeue=False); we do not.": {
        "hooks.signals_of_reject": "store broker",
    },
    "The request given to task_received has a type in Celery; ours has none.": {
        "hooks.more_of_the_request_given_to_task_received": "store broker",
    },
    "Celery's retry takes unknown options; ours raises.": {
        "retries.extra_options_are_accepted": "store broker eager",
    },
    "Celery takes retries= as a call option; we refuse it.": {
        "retries.first_run_can_be_numbered": "store",
        "retries.backoff_doubles": "store",
    },
    "In Celery a retry's countdown shows as request.eta; ours is None.": {
        "retries.countdown_becomes_an_eta": "store",
    },
    "Celery sends a retry when retry() is called; we do when the task ends, or not after Ignore.": {
        "retries.without_throwing": "store broker",
    },
    "Celery does not autoretry the error of an exhausted retry(); we do.": {
        "retries.autoretry_with_no_retries_by_hand": "store broker eager",
    },
    "Celery's request shows the argsrepr and kwargsrepr of the call; ours shows the arguments.": {
        "running.request_with_hidden_reprs": "broker",
    },
    "request.ignore_result is False in Celery; ours is None.": {
        "running.request_flags": "store broker eager",
    },
    "Celery's request has time_limit, soft_time_limit and replaced_task_nesting; ours raises.": {
        "running.request_time_limit_fields": "store broker eager",
        "running.request_rare_fields": "store broker eager",
        "workflows.replacement_keeps_the_id": "store broker eager",
    },
    "Celery's request has origin and reply_to; ours are None.": {
        "running.request_origin_and_reply_to": "store broker",
    },
    "Celery's request has the args of a direct call; ours has none.": {
        "running.request_of_a_direct_call": "store broker eager",
    },
    "Celery returns a dict subclass with __getattr__ as a dict; we give its keys.": {
        "running.returns_a_dict_with_getattr": "store broker eager",
    },
    "Celery stores a returned handle as its tuple; we fail to encode it.": {
        "running.returns_a_handle": "store broker",
        "running.returns_the_handle_of_a_chord": "store broker",
    },
    "After Ignore, Celery's state is PENDING, or eagerly holds the Ignore; ours is IGNORED with None.": {
        "running.custom_state_stays_after_ignore": "eager",
        "running.success_set_by_hand": "eager",
        "running.state_after_ignore": "store eager",
    },
    "Celery takes update_state(task_id=own) from a thread; we refuse it.": {
        "running.state_set_from_a_thread": "store eager",
    },
    "Eager Celery writes another task's state; we refuse.": {
        "running.state_of_another_task": "eager",
    },
    "Celery marks a requeued message as redelivered; we do not.": {
        "running.reject_with_requeue": "store broker",
    },
    "Eager Celery refuses get() inside a task; we allow it.": {
        "running.waiting_inside_a_task_is_refused": "eager",
    },
    "Celery's soft limit fires in a task that uses alarms; ours does not.": {
        "running.soft_limit_in_a_task_that_uses_alarms": "store broker",
    },
    "Celery's terminate runs the task's SIGTERM handler; ours does not.": {
        "running.terminate_runs_the_handler_of_the_task": "store broker",
    },
    "Celery cannot await a task; we do, but outside its __call__ (allow once it is inside).": {
        "running.call_is_overridden_around_a_coroutine": "store broker eager",
    },
}
