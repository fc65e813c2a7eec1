"""FastAPI: awaited enqueues, a Pydantic model as an argument, and a client that a child's tasks share.

chervil -A service worker
uvicorn service:api
"""

from pathlib import Path

import aiosqlite
from fastapi import FastAPI
from pydantic import BaseModel

from chervil import Chervil, signals

api = FastAPI()
app = Chervil("service")
clients: dict[str, aiosqlite.Connection] = {}


class Reading(BaseModel):
    sensor: str
    celsius: float


@signals.worker_process_init.connect
async def connect(**_):
    clients["db"] = await aiosqlite.connect(Path(__file__).with_name("readings.db"), isolation_level=None)
    await clients["db"].execute("CREATE TABLE IF NOT EXISTS readings (sensor, celsius)")


@signals.worker_process_shutdown.connect
async def disconnect(**_):
    await clients.pop("db").close()
    print("Closed the database.")


@app.task(pydantic=True)
async def record(reading: Reading) -> float:
    """Returns the sensor's mean so far."""
    await clients["db"].execute("INSERT INTO readings VALUES (?, ?)", (reading.sensor, reading.celsius))
    mean = "SELECT avg(celsius) FROM readings WHERE sensor = ?"
    [[celsius]] = await clients["db"].execute_fetchall(mean, (reading.sensor,))
    return celsius


@api.post("/readings", status_code=202)
async def submit(reading: Reading):
    return {"id": (await record.adelay(reading.model_dump())).id}


@api.get("/readings/{job_id}")
async def outcome(job_id: str):
    return {"mean": await record.AsyncResult(job_id).aget(timeout=30)}
