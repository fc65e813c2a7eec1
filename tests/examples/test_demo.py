import subprocess
import sys

from tests.support.project import ROOT


def test_the_demo_counts_right():
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    assert "There are 41,538 primes below 500,000." in output
