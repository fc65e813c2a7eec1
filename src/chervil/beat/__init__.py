"""Schedules. A tick's job and the record that it was fired commit together, so there is no leader.

`schedules` says when, `entries` what is due, `registry` keeps entries in the store, and `scheduler` is the
loop. `host` runs a subclass of `celery_scheduler`, such as django-celery-beat's.
"""
