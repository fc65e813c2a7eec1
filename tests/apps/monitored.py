"""Tasks for the tests of metrics, probes, logs, traces and error reports."""

import json
import logging
import os
import signal
import time

from tests.support.inside import make_app, note, wait_for_gate

app = make_app()
log = logging.getLogger("shop")

if os.environ.get("TRACED"):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    from chervil.contrib import tracing

    class LedgerExporter(SpanExporter):
        def export(self, spans):
            for span in spans:
                note("span", span.name, span=json.loads(span.to_json()))

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(LedgerExporter(), schedule_delay_millis=60_000))
    tracing.instrument(provider)

if os.environ.get("REPORTED"):
    import sentry_sdk

    from chervil.contrib.sentry import ChervilIntegration

    class LedgerTransport(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            if report := envelope.get_event():
                note("report", report.get("transaction"), report=report)

    sentry_sdk.init(
        transport=LedgerTransport(),
        integrations=[ChervilIntegration()],
        auto_enabling_integrations=False,
    )


if gate := os.environ.get("FROZEN_UNTIL"):
    # A signal's handler runs on the thread of the main loop.
    signal.signal(signal.SIGURG, lambda *_: wait_for_gate(gate))


@app.task
def add(x, y):
    return x + y


@app.task
async def add_later(x, y):
    return x + y


@app.task
def total(numbers):
    return sum(numbers)


@app.task
def work(seconds=0, gate=None):
    note("start")
    time.sleep(seconds)
    if gate:
        wait_for_gate(gate)


@app.task
def fan_out(count):
    add.delay_many([(1, 1)] * count)


@app.task
def fail(message="no tea"):
    raise ValueError(message)


@app.task(throws=(KeyError,))
def fail_as_expected():
    raise KeyError("tea")


@app.task(bind=True)
def flaky(self):
    if not self.request.retries:
        raise self.retry(exc=OSError("once"), countdown=0)


@app.task(time_limit=0.2)
def overrun():
    time.sleep(60)


@app.task(acks_late=False)
def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@app.task
def talk(text):
    log.warning("said %s", text, extra={"order": 7, "api_key": "hunter2"})


def post(job):
    log.warning("posting")
    if job.data == "bad":
        raise OSError("no stamp")


if app.conf.store_url:
    app.queue("letters").process(post)
