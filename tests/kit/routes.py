"""What the HTTP router takes, read from its own patterns."""

import itertools
from re import _parser
from unittest.mock import MagicMock

from inferbus_gateway.http.routes import HttpRoutes


def every_route():
    """Each method and path, with 1 for each open part, and the permission that it needs."""
    for pattern, routes in HttpRoutes(MagicMock(), MagicMock()).routes.items():
        for path in _texts_of(_parser.parse(pattern)):
            yield from ((method.decode(), path, route.permission) for method, route in routes.items())


