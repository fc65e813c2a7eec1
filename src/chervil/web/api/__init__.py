"""The HTTP API. A function's annotations are both how its request is checked and its OpenAPI entry."""

from chervil.web.api import managing, openapi, working
from chervil.web.api.endpoints import problem

ENDPOINTS = [*working.api.endpoints, *managing.api.endpoints]
ROUTES = [*(endpoint.route() for endpoint in ENDPOINTS), openapi.route(ENDPOINTS)]

__all__ = ["ROUTES", "problem"]
