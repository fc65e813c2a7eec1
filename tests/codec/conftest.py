import sys

import pytest

from chervil.codec import json, serializers


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    """Registrations end with the test that made them."""
    monkeypatch.setattr(serializers, "_registered", {})
    monkeypatch.setattr(json, "_encoders", {})
    monkeypatch.setattr(json, "_decoders", {})


@pytest.fixture
def without_kombu(monkeypatch):
    """Once kombu is imported its tags are used, and ours would go untested."""
    monkeypatch.delitem(sys.modules, "kombu.utils.json", raising=False)
