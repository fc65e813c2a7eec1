import re
import subprocess
import sys

from tests.support.project import ROOT


def run(example):
    return subprocess.check_output([sys.executable, ROOT / "examples" / example], text=True).splitlines()


def test_emails_are_retried_and_a_dead_letter_is_mended():
    assert run("emails.py") == [
        "sent to ada@example.com on attempt 1",
        "sent to ben@busy.example on attempt 3",
        "failed: 'cleo.example.com' is no address",
        "sent to cleo@example.com on attempt 1",
    ]


def test_small_tenants_end_long_before_the_large_one():
    bakery, florist, bigcorp = (int(re.search(r"number (\d+)", line)[1]) for line in run("tenants.py"))
    assert max(bakery, florist) < 100
    assert bigcorp == 510


def test_inference_is_batched_and_its_answer_is_streamed():
    assert run("inference.py") == [
        "embedding a batch of 4",
        "embedding a batch of 2",
        "Chervil tastes faintly of aniseed ",
    ]
