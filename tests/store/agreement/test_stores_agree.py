"""The stores cannot be told apart. To hunt further, raise AGREEMENT_RUNS."""

import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.store.agreement.machine import Stores

RUNS = int(os.environ.get("AGREEMENT_RUNS", "40"))
SEEDED = settings(
    max_examples=RUNS,
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.timeout(RUNS * 10)
def test_the_same_calls_get_the_same_answers(new_store_url):
    kinds = ["sqlite", "redis", "postgres"]
    run_state_machine_as_test(lambda: Stores({kind: new_store_url(kind) for kind in kinds}), settings=SEEDED)
