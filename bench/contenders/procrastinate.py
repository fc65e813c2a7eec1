"""Procrastinate on psycopg. It keeps no results. Run as a program, it is one worker process."""

import psycopg
import uvloop
from procrastinate import App, PsycopgConnector, SyncPsycopgConnector

from bench.contenders import job

WORKERS = [job.command(f"python -m {__name__}")] * job.PROCESSES

_is_worker = __name__ == "__main__"
_connections = job.THREADS // 2 if _is_worker else job.PRODUCERS
_connector = PsycopgConnector if _is_worker else SyncPsycopgConnector
app = App(connector=_connector(conninfo=job.URL, min_size=_connections, max_size=_connections))

connection: psycopg.Connection


@app.task(name="task", queue="bench")
async def task(number, text):
    if job.SHAPE == "keyed":
        await task.configure(queue=job.UNSERVED, queueing_lock=str(number)).defer_async(
            number=number, text=text
        )
    await job.async_work(number, text)


def connect():
    global connection
    connection = psycopg.connect(job.URL, autocommit=True)
    app.open()


def install():
    app.schema_manager.apply_schema()


def send(number, text):
    if job.SHAPE == "unique":
        return task.configure(queueing_lock=str(number)).defer(number=number, text=text)
    if job.SHAPE == "transaction":
        with connection.transaction():
            connection.execute(job.ORDER)
            return task.configure(connection=connection).defer(number=number, text=text)
    return task.defer(number=number, text=text)


def send_many(jobs):
    return task.batch_defer(*({"number": number, "text": text} for number, text in jobs))


def waiting():
    return connection.execute("SELECT count(*) FROM procrastinate_jobs").fetchone()[0]


async def _serve():
    async with app.open_async():
        await app.run_worker_async(queues=["bench"], concurrency=job.THREADS)


if _is_worker:
    uvloop.run(_serve())
