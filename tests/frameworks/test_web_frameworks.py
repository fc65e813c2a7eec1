def test_flask_tasks_run_in_the_application_context(new_site):
    site = new_site("flask_app", FLASK_GREETING="Moin")
    site.start("chervil", "-A", "site_app", "worker", "-c", "1")
    greeting = site.evaluate(
        """
        from site_app import app
        from tests.support.waiting import wait_until

        browser = app.test_client()
        url = "/greetings/" + browser.post("/greetings", data={"name": "Ada"}).json["id"]
        wait_until(lambda: browser.get(url).json["ready"])
        print(browser.get(url).text)
        """
    )
    assert greeting == {"ready": True, "greeting": "Moin, Ada"}


def test_fastapi_awaits_tasks_that_share_a_client(new_site):
    site = new_site("fastapi_app")
    worker = site.start("chervil", "-A", "service", "worker", "--processes", "1")
    means = site.evaluate(
        """
        from fastapi.testclient import TestClient
        from service import api

        with TestClient(api) as browser:
            def submit(celsius):
                job = browser.post("/readings", json={"sensor": "roof", "celsius": celsius}).json()
                return browser.get("/readings/" + job["id"]).json()["mean"]

            print([submit(10), submit(20)])
        """
    )
    assert means == [10, 15]
    assert worker.stop() == 0
    assert "Closed the database." in worker.log
