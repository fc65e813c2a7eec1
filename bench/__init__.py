"""Races Chervil against other task queues. See docs/benchmarks.md."""
