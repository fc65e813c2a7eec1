"""The HTTP API. A function's annotations are both how its request is checked and its OpenAPI entry."""

from chervil.admin.web.api import jobs, manage, openapi
from chervil.admin.web.api.endpoints import problem

ENDPOINTS = [*jobs.api.endpoints, *manage.api.endpoints]
ROUTES = [*(endpoint.route() for endpoint in ENDPOINTS), openapi.route(ENDPOINTS)]

__all__ = ["ROUTES", "problem"]
