"""A stack that was formatted before must read just as one that Python formats afresh."""

import traceback

import pytest

from chervil.app.tracebacks import format_error


def plain(number):
    return {}[number] if number % 2 else [][number]


def caused(number):
    try:
        plain(number)
    except LookupError as error:
        error.add_note(f"note {number}")
        raise ValueError(number) from error


def while_handling(number):
    try:
        caused(number)
    except ValueError:
        raise OSError(number, "twice") from (None if number % 2 else KeyError("never raised"))


def in_a_handler(number):
    try:
        caused(number)
    finally:
        plain(number + 1)


def grouped(number):
    raise ExceptionGroup("all", [raised_by(caused, number), ExceptionGroup("in", [raised_by(plain, 1)])])


def circular(number):
    first, second = raised_by(plain, number), raised_by(caused, number)
    first.__cause__, second.__cause__ = second, first
    raise first


def recursive(number):
    return recursive(number + 1) if number < 50 else compile("1 +", "text", "eval")


def equal_code_in_two_files(number):
    exec(compile("missing_name", f"file{number % 2}.py", "exec"))


def raised_by(function, number):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(number)
    return caught.value


@pytest.mark.parametrize(
    "function",
    [plain, caused, while_handling, in_a_handler, grouped, circular, recursive, equal_code_in_two_files],
)
def test_the_text_is_pythons_own(function):
    for number in range(4):
        error = raised_by(function, number)
        for start in (error.__traceback__, error.__traceback__.tb_next, None):
            assert format_error(error, start) == "".join(
                traceback.format_exception(type(error), error, start)
            )
