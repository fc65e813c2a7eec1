"""The options that `worker` and `beat` share for metrics and logs."""

from __future__ import annotations

import os

import click

from chervil.cli.options import together
from chervil.worker.logs import FORMAT_VARIABLE


def _choose_log_format(context: click.Context, option: click.Parameter, chosen: str | None) -> None:
    if chosen:  # through the environment, which spawned children inherit
        os.environ[FORMAT_VARIABLE] = chosen


monitoring_options = together(
    click.option(
        "--metrics-port", type=click.IntRange(0, 65_535), help="Serve /metrics, /healthz and /readyz."
    ),
    click.option("--metrics-host", metavar="HOST", help="Where that port listens. Default: 127.0.0.1."),
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        envvar=FORMAT_VARIABLE,
        expose_value=False,
        callback=_choose_log_format,
        help="json writes one object a line.",
    ),
)
