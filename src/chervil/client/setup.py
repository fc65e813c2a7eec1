"""Builds a store and codecs from settings."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any
from urllib.parse import quote

from chervil.client.settings import DEFAULTS, Settings
from chervil.client.status import StatusCodec
from chervil.codec import Codec
from chervil.exceptions import ImproperlyConfigured
from chervil.store.protocol import StoreOptions
from chervil.utils import units

log = logging.getLogger("chervil")


def store_url(conf: Settings, home: Path) -> str | None:
    """`home` is the folder of the app's module, so that producers and workers agree from any folder.

    None for an app that has only a broker.
    """
    broker = conf.broker_url
    if broker is not None and str(broker).startswith(("sqlite", "postgres")):
        scheme = str(broker).partition(":")[0]
        raise ImproperlyConfigured(f"A {scheme}:// URL names a store, not a broker. Pass it as store=.")
    if conf.store_url is not None:
        return str(conf.store_url)
    if broker is not None:
        return None
    if not conf.store_default_sqlite:
        raise ImproperlyConfigured(
            "This app has nowhere to send jobs. Pass store=, or set CHERVIL_STORE_URL."
        )
    path = home / "chervil.db"
    log.warning("No store is named, so jobs are kept in %s", path)
    return f"sqlite:///{quote(str(path))}"


def store_options(conf: Settings) -> StoreOptions:
    return StoreOptions(
        timeout=units.seconds("store_timeout", conf.store_timeout),
        pool_size=units.whole_number("store_pool_size", conf.store_pool_size, 1),
        backoff=units.seconds("store_reconnect_backoff", conf.store_reconnect_backoff),
        backoff_max=units.seconds("store_reconnect_backoff_max", conf.store_reconnect_backoff_max),
        create=bool(conf.store_create),
        accept_risks=bool(conf.store_accept_risks),
    )


def payload_codec(conf: Settings) -> Codec:
    return _codec(conf, conf.accept_content, conf.max_payload_bytes)


def status_codec(conf: Settings) -> StatusCodec:
    values = _codec(conf, conf.result_accept_content or conf.accept_content, conf.max_payload_bytes)
    # Errors are always JSON, and must be storable however tight the settings for values are.
    errors = _codec(conf, ("json",), max(conf.max_payload_bytes, DEFAULTS["max_payload_bytes"]))
    return StatusCodec(values, errors, conf.result_serializer, conf.result_compression)


def _codec(conf: Settings, accept: Any, max_bytes: int) -> Codec:
    return Codec(
        accept=accept,
        max_bytes=max_bytes,
        signing_keys=conf.signing_keys,
        verify=conf.verify_signatures,
        encryption_keys=conf.encryption_keys,
    )
