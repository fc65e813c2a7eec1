"""An idle worker's claim, in one trip instead of three.

If just one job waits, there is no order to keep and no batch to bound, so the survey can lease it too.
"""

from __future__ import annotations

from chervil.store.records import ClaimedJob
from chervil.store.sql.claiming import LEASE, SURVEY, Request, Survey, summarize, survey
from chervil.store.sql.rows import ACTIVE, NO_TIES, WAITING, decode_ties
from chervil.store.sql.session import Row, Session

_LONGEST_PAYLOAD = 2**16  # a longer one is read afterwards, while its lease is being renewed
_CLAIMED = f"""
    id, token, queue, name,
    coalesce(payload, (
        SELECT payload FROM {{payloads}} AS long
        WHERE long.id = {{jobs}}.id AND {{jobs}}.size <= {_LONGEST_PAYLOAD})),
    options, priority, retries, losses, created_at, ties"""
_SURVEY_AND_LEASE = f"""
    WITH survey(queue, head, due_in, paused, has_staged, has_line_limits) AS MATERIALIZED ({SURVEY}),
    lone AS (
        SELECT addresses[1] AS address FROM (
            SELECT ARRAY(
                SELECT ctid FROM {{jobs}} WHERE queue AMONG :queues AND state = {WAITING} LIMIT 2) OFFSET 0
        ) AS waiting(addresses)
        WHERE cardinality(addresses) = 1 AND (
            SELECT count(head) = 1 AND bool_and(
                coalesce(due_in > 0, true) AND NOT (has_staged OR has_line_limits)
                AND (head IS NULL OR paused IS NULL))
            FROM survey)),
    leased AS (
        {LEASE} WHERE ctid = (
            SELECT ctid FROM {{jobs}}
            WHERE ctid = (SELECT address FROM lone) AND state = {WAITING}
                AND losses = 0 AND NOT name AMONG :unbuffered
                AND (ties IS NULL OR (SELECT id FROM {{lines}} ORDER BY id LIMIT 1) IS NULL)
            FOR UPDATE SKIP LOCKED)
        RETURNING {_CLAIMED})
    SELECT * FROM survey LEFT JOIN leased ON leased.queue = survey.queue"""
_LEASED = f"SELECT {_CLAIMED} FROM {{jobs}} WHERE queue AMONG :queues AND state = {ACTIVE} AND token = :token"
_SURVEY_COLUMNS = 6


class LoneClaim:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._is_resend = False

    def attempt(self, session: Session) -> tuple[Survey, list[ClaimedJob]]:
        """The survey is from before the lease."""
        request, is_resend, self._is_resend = self._request, self._is_resend, True
        if is_resend and (leased := session.read(_LEASED, queues=request.queues, token=request.token)):
            return survey(session, request.queues), list(map(_job, leased))
        rows = session.read(
            _SURVEY_AND_LEASE,
            queues=request.queues,
            no_ties=b"",
            unbuffered=list(request.unbuffered),
            lease=float(request.lease),
            token=request.token,
        )
        jobs = [_job(row[_SURVEY_COLUMNS:]) for row in rows if row[_SURVEY_COLUMNS] is not None]
        return summarize(row[:_SURVEY_COLUMNS] for row in rows), jobs


def _job(row: Row) -> ClaimedJob:
    job = ClaimedJob(*row[:-1])
    job.links = (NO_TIES if row[-1] is None else decode_ties(row[-1])).links
    return job
