"""Workers: `chervil worker`, which `launch` starts; the in-process `Worker`, in `embedded`; and `pull`.

A worker's `loop` has a `fetcher` claim jobs, and submits them to one of the `executors`. There the `runner`
turns each job into an outcome, which the `completer` takes back to the store or broker.
"""
