"""One engine, two dialects: `sqlite` and `postgres` each supply a `session.Database`.

`store` is the way in. A call on jobs that have no relations takes a few set-based statements. What
those decline goes to the general path, which loads rows in bulk (`unit_of_work`), runs the `moves` on them
as objects, and writes them back in bulk.
"""
