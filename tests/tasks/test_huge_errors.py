"""An exception may hold a value that is small in memory, and vast as text."""

import tracemalloc

import pytest

from chervil import Chervil
from chervil.contrib.testing import Sandbox


@pytest.mark.parametrize("is_cause", [False, True])
def test_an_error_whose_value_repeats_its_parts_is_never_written_out(is_cause):
    app = Chervil(set_as_current=False)

    @app.task
    def fail():
        error = ValueError("too many", ["x" * 10**6] * 100)
        if is_cause:
            raise ValueError("too many") from error
        raise error

    with Sandbox(app) as sandbox:
        result = fail.delay()
        tracemalloc.start()
        try:
            sandbox.run_until_idle(propagate=False)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (type(result.result), result.result.args[0]) == (ValueError, "too many")
    assert peak < 20 * 10**6
