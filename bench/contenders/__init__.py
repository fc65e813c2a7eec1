"""One adapter a contender. These modules run in the contender's environment, not the harness's.

An adapter reads the trial's settings from `job`, registers one task that calls `job.work`, and defines:

    WORKERS                     the commands to start, one process tree each
    send(number, text)          enqueues one job and returns a handle to it
    waiting()                   how many jobs the store holds
    send_many(jobs, **options)  enqueues (number, text) pairs in bulk, if the contender can
    result(handle)              waits for a job's result, if the contender keeps results
    connect()                   optional; called once in each producer, before the others
    install()                   optional; makes the tables, in the first producer only
    new_event_loop()            optional; for an async adapter that does not run on uvloop

The functions are all plain or all `async`. `client` calls them for the harness. Importing an adapter must
leave no connection open, because producers are forked. `job.SHAPE` is empty or a feature of the contender.
"""
