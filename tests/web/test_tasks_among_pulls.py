def test_a_pull_leaves_a_tasks_call_for_a_python_worker(app, queue, http, store_kind):
    result, job = app.send_task("brand_new", queue=queue.name), queue.add("plain")
    reply = http.post("api/queues/work/pull", json={"limit": 10})
    assert [each["id"] for each in reply.json()["jobs"]] == [job.id]
    assert app.job(result.id).state in ("delayed", "waiting")
