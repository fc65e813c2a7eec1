"""Schedules at work. A tick's job and the record that it was fired commit together, so there is no leader.

`entries` says what is to run and when, `rules` which ticks are due, `registry` keeps both in the
store, `jobs` turns a tick into a job, and `scheduler` is the loop around them.
"""
