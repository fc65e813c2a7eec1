"""Our faults in workflows, callbacks, errbacks, stamps and result trees."""

FAULTS = {
    "Celery links an equal callback once; we run it twice.": {
        "callbacks.callback_linked_twice": "store broker eager",
    },
    "Celery gives a group's callback no arguments; we give it the values.": {
        "callbacks.callback_on_a_group": "store broker eager",
    },
    "Celery refuses link= on a group's call; we accept it.": {
        "callbacks.group_refuses_link_as_an_option": "store broker eager",
    },
    "Celery gives a bound errback the id; we give it request, error and traceback.": {
        "callbacks.bound_errback_arguments": "store broker eager",
    },
    "An errback's request has the parent's value in args, and retries, in Celery; ours lacks them.": {
        "callbacks.errback_reads_the_request": "store eager",
    },
    "Celery calls a replaced task's errback under that task's id; we use the step's, or skip it.": {
        "callbacks.errback_survives_a_replacement": "store",
        "callbacks.errback_of_a_task_replaced_by_a_group": "store eager",
    },
    "Celery runs a group's errback for each failure; we run it once.": {
        "callbacks.group_errback_with_two_failures": "store eager",
    },
    "Celery gives a chord's errback the body's id and a ChordError; we give the member's id and error.": {
        "callbacks.chord_errback_when_the_header_fails": "store eager",
        "callbacks.chord_errback_when_two_members_fail": "store eager",
        "callbacks.body_errback_when_the_header_fails": "store eager",
        "callbacks.chain_errback_around_a_chord": "store eager",
        "callbacks.chord_errback_when_a_chain_in_the_header_fails": "store eager",
    },
    "Under task_allow_error_cb_on_chord_header Celery calls members' and body's errbacks; we call one.": {
        "callbacks.header_errbacks_allowed_with_one_failure": "store broker",
        "callbacks.header_errbacks_allowed_with_two_failures": "store broker eager",
    },
    "Celery's get() on a failed chord raises the member's error; we raise ChordError.": {
        "callbacks.error_of_a_chord": "broker",
    },
    "Celery leaves these later steps pending; we fail them.": {
        "calling.expired_step_ends_a_chain": "store",
    },
    "Celery publishes what follows a task before task_postrun; we do after.": {
        "hooks.next_step_is_published_before_postrun": "broker",
        "hooks.callback_is_published_before_postrun": "broker",
        "hooks.body_is_published_before_postrun": "broker",
    },
    "In Celery each member of a lone group is its own root; we give all the first one's id.": {
        "lineage.parents_in_a_group": "store broker eager",
    },
    "Celery's children list the callbacks and calls that a task sent; ours leave them out.": {
        "lineage.children_list_what_a_task_sent": "eager",
        "lineage.children_list_callbacks": "broker eager",
    },
    "Celery's request shows chord, chain, callbacks and errbacks; ours are empty.": {
        "lineage.header_knows_its_body": "store eager",
        "lineage.request_lists_the_rest_of_the_chain": "store",
        "lineage.request_lists_callbacks_and_errbacks": "store eager",
    },
    "In Celery a group's members have no parent; ours have the step before the group.": {
        "lineage.tree_of_a_step_then_a_group": "store broker eager",
        "lineage.tree_of_a_group_amid_a_chain": "store broker eager",
        "lineage.frozen_group_amid_a_chain": "store broker eager",
    },
    "In Celery the parent of a chord's result is the header; ours is the step before.": {
        "lineage.tree_of_a_chord_whose_body_is_a_chain": "store broker eager",
    },
    "Celery's stamps reach neither a chord's body nor a replacement ({}); ours do, or are None.": {
        "lineage.stamp_on_a_chord": "store broker eager",
        "lineage.stamp_reaches_a_replacement": "store broker eager",
    },
    "In Celery a later stamp replaces or goes before an earlier one; we keep the earlier first.": {
        "lineage.inner_and_outer_stamps_of_one_name": "store broker eager",
        "lineage.appended_stamps": "store broker eager",
    },
    "Celery visits a step's callbacks before the step; we do after.": {
        "lineage.order_of_a_visit": "store broker eager",
    },
    "Celery's clone copies nested options; ours shares them.": {
        "signatures.clone_has_its_own_options": "store broker eager",
    },
    "Celery skips an empty chain; we raise.": {
        "workflows.empty_chain": "store broker eager",
        "workflows.empty_chain_in_a_group": "store broker eager",
        "workflows.empty_chain_in_a_header": "store broker eager",
    },
    "Celery drops an empty group from a chain and unwraps a group of one; we pass a list on.": {
        "workflows.empty_group_first_in_a_chain": "broker",
        "workflows.empty_group_amid_a_chain": "broker",
        "workflows.group_of_one_amid_a_chain": "broker",
    },
    "In Celery nothing runs after Ignore or Reject; we go on.": {
        "workflows.ignore_ends_a_chain": "store eager",
        "workflows.ignore_skips_the_callback": "store eager",
        "workflows.ignore_in_a_header": "store",
        "workflows.state_of_a_step_after_ignore": "store eager",
        "workflows.reject_ends_a_chain": "eager",
        "workflows.reject_skips_the_callback": "eager",
        "workflows.reject_in_a_header": "eager",
    },
    "In Celery clearing request.chain or request.callbacks stops them; we run them.": {
        "workflows.clearing_the_chain_ends_it": "store broker",
        "workflows.clearing_the_callbacks_skips_them": "store broker eager",
    },
    "Random, with a failure: we call other errbacks than Celery, or fail steps that it leaves pending.": {
        "random.seed_005": "store eager",
        "random.seed_013": "store broker eager",
        "random.seed_026": "store eager",
        "random.seed_034": "store eager",
        "random.seed_040": "store broker eager",
        "random.seed_044": "store eager",
        "random.seed_058": "store eager",
        "random.seed_062": "store eager",
        "random.seed_071": "store broker eager",
        "random.seed_075": "store broker eager",
        "random.seed_077": "store eager",
    },
    "Random, with Ignore or Reject: Celery stops there and leaves the rest pending; we go on or fail.": {
        "random.seed_007": "eager",
        "random.seed_009": "store eager",
        "random.seed_011": "store broker eager",
        "random.seed_012": "store",
        "random.seed_035": "eager",
        "random.seed_041": "eager",
        "random.seed_050": "eager",
        "random.seed_060": "store eager",
        "random.seed_065": "store eager",
        "random.seed_068": "eager",
        "random.seed_074": "store",
    },
}
