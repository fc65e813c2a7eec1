import os

from starlette.testclient import TestClient

from chervil import Chervil

os.environ["CHERVIL_TOKEN"] = "a-long-random-token"
app = Chervil("shop")


def after(page):
    client = TestClient(page.site, base_url="http://ops.example.com")  # in this process, with no socket
    reply = client.request("GET", "/jobs/api/queues", headers={"Authorization": "Bearer a-long-random-token"})
    assert reply.status_code == 200
