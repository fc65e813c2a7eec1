"""Integrations with other libraries. Each is imported only by a program that uses it."""
