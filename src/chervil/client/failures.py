"""What an add that failed midway has stored. Its error carries that, so that a retry sends only the rest."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from chervil.exceptions import ChervilError
from chervil.store.calls import is_foreign, may_have_had_effect

_ATTRIBUTE = "_chervil_fates"


class Fates(NamedTuple):
    """Positions among the jobs of a failed call. The others were not stored."""

    stored: Sequence[int]  # or turned away as repeats
    uncertain: Sequence[int]
    refused: Mapping[int, str]  # the repeats, each with the job in its way


def fates_in(error: BaseException) -> Fates | None:
    return vars(error).get(_ATTRIBUTE)


def forget_fates(error: BaseException) -> BaseException:
    """For an error whose positions are about other jobs than the caller's."""
    vars(error).pop(_ATTRIBUTE, None)
    return error


def note_failure(
    error: BaseException,
    stored: Iterable[int],
    failed: range = range(0),
    refused: Mapping[int, str] | None = None,
) -> None:
    """Notes that the `stored` positions went in, and that the part of the call at `failed` then raised."""
    part = fates_in(error) or Fates((), range(len(failed)) if may_have_had_effect(error) else (), {})
    vars(error)[_ATTRIBUTE] = Fates(
        [*stored, *(failed[index] for index in part.stored)],
        [failed[index] for index in part.uncertain],
        refused or {},
    )


def split(error: Exception, fates: Fates, sizes: Iterable[int]) -> list[dict[int, str] | Exception]:
    """For calls that were sent as one, each one's answer, or its own copy of the error."""
    stored, uncertain = set(fates.stored), set(fates.uncertain)
    answers: list[dict[int, str] | Exception] = []
    start = 0
    for size in sizes:
        own = range(start, start + size)
        refused = {index - start: fates.refused[index] for index in own if index in fates.refused}
        if stored.issuperset(own):
            answers.append(refused)
        else:
            twin = _copy(error)
            vars(twin)[_ATTRIBUTE] = Fates(
                [index - start for index in own if index in stored],
                [index - start for index in own if index in uncertain],
                refused,
            )
            answers.append(twin)
        start += size
    return answers


def _copy(error: Exception) -> Exception:
    with suppress(Exception):  # a constructor need not take its own `args`
        twin = copy.copy(error)
        twin.__cause__ = error.__cause__
        return twin.with_traceback(error.__traceback__)
    return error


class BulkAdd:
    """Surrounds a bulk call, and gives whatever it raises the attributes `stored` and `uncertain`."""

    jobs: Sequence[Any] = ()  # once all are built
    refused: Mapping[int, str] | None = None  # once all are sent

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        jobs, everything = self.jobs, range(len(self.jobs))
        if not jobs:
            forget_fates(error)  # it came from the caller's iterator
        if fates_in(error) is None:
            if self.refused is None:
                note_failure(error, (), everything)
            else:
                note_failure(error, everything, refused=self.refused)
        fates: Fates = vars(error).pop(_ATTRIBUTE)
        holders = {index: fates.refused.get(index, jobs[index].id) for index in fates.stored}
        stored = {index: str(each) for index, each in holders.items() if not is_foreign(each, jobs[index])}
        uncertain = {index: jobs[index].id for index in fates.uncertain}
        vars(error).update(stored=stored, uncertain=uncertain)
        if stored or uncertain:
            _append(
                error,
                f"Of the call's {len(jobs):,} jobs, {len(stored):,} were stored and {len(uncertain):,} may "
                "have been. This error's `stored` and `uncertain` have their ids, by position.",
            )


def _append(error: BaseException, sentence: str) -> None:
    if isinstance(error, ChervilError) and error.args == (str(error),):
        error.args = (f"{error} {sentence}",)
    else:
        error.add_note(sentence)
