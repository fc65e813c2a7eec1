import pytest


@pytest.fixture
def monitored(project, sqlite_url):
    return project.load("monitored", sqlite_url)
