"""Schedules. A tick's job and the record that it was fired commit together, so there is no leader.

`schedules` says when, `entries` what is due, `storage` keeps entries in the store, and `scheduler` is the
loop. `celery_scheduler` runs a scheduler written for Celery, such as django-celery-beat's.
"""
