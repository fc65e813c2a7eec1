"""Runs applications that are written for Celery itself, with Celery installed."""

from chervil.contrib.celery.transport import Transport

__all__ = ["Transport"]
