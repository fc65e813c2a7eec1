"""Transports carry messages. `open_transport` picks one by the broker's URL."""

from __future__ import annotations

from urllib.parse import urlsplit

from chervil.broker.routing import Topology
from chervil.broker.transports.base import Transport
from chervil.client.settings import Settings
from chervil.exceptions import ImproperlyConfigured
from chervil.utils.imports import require

_REDIS = "redis", "RedisTransport", "redis"
_AMQP = "amqp", "AmqpTransport", "amqp"
_BY_SCHEME = {
    **dict.fromkeys(("redis", "rediss", "redis+socket", "sentinel"), _REDIS),
    **dict.fromkeys(("amqp", "amqps", "pyamqp"), _AMQP),
    "sqs": ("sqs", "SqsTransport", "sqs"),
}
_ANY_OTHER = "kombu", "KombuTransport", "amqp"


def broker_url(conf: Settings) -> str:
    """Celery takes a list of URLs to fail over between, or one string with semicolons."""
    url = conf.broker_url
    return ";".join(url) if isinstance(url, list | tuple) else str(url)


def open_transport(conf: Settings, topology: Topology) -> Transport:
    """Checks the URL and returns its transport, without connecting."""
    url = broker_url(conf)
    scheme, separator, _ = url.partition("://")
    if not separator:
        raise ImproperlyConfigured(
            f"The broker URL {'has no scheme' if url else 'is empty'}. Use redis://host/0 or amqp://host//."
        )
    module, name, extra = _BY_SCHEME.get(scheme.lower(), _ANY_OTHER)
    if scheme.lower() in _BY_SCHEME and extra != "redis" and not all(map(_is_valid, url.split(";"))):
        raise ImproperlyConfigured(
            "The broker URL cannot be read. Check its port, and percent-encode any of / ; ? # [ ] "
            "in its password, as urllib.parse.quote(password, safe='') does."
        )
    kind = getattr(require(f"{__name__}.{module}", f"A {scheme}:// broker", extra), name)
    transport: Transport = kind(url, conf, topology)
    return transport


def _is_valid(url: str) -> bool:
    """Whether `url` parses. Kombu would quote part of an unescaped password in its own error."""
    try:
        return urlsplit(url).port != 0 and ("://" in url or not url)
    except ValueError:
        return False
