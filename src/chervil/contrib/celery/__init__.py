"""Runs applications that are written for Celery itself, with Celery installed."""
