"""Flask's application factory, with tasks that run inside the application context.

chervil -A site_app worker
flask -A site_app run
"""

from flask import Flask, current_app, request

from chervil import Chervil, Task, shared_task


@shared_task
def greet(name):
    return f"{current_app.config['GREETING']}, {name}"


def init_tasks(flask_app):
    class TaskInContext(Task):
        def __call__(self, *args, **kwargs):
            with flask_app.app_context():
                return self.run(*args, **kwargs)

    tasks = Chervil(flask_app.name, task_cls=TaskInContext)
    tasks.config_from_object(flask_app.config["TASKS"])
    tasks.set_default()
    flask_app.extensions["tasks"] = tasks


def create_app():
    flask_app = Flask(__name__)
    flask_app.config.from_mapping(GREETING="Hello", TASKS={"task_time_limit": 30})
    flask_app.config.from_prefixed_env()
    init_tasks(flask_app)

    @flask_app.post("/greetings")
    def start():
        return {"id": greet.delay(request.form["name"]).id}, 202

    @flask_app.get("/greetings/<job_id>")
    def look(job_id):
        result = greet.AsyncResult(job_id)
        return {"ready": result.ready(), "greeting": result.result if result.successful() else None}

    return flask_app


app = create_app()
tasks = app.extensions["tasks"]
