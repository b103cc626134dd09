"""What the HTTP router takes, read from its own patterns."""

import itertools
from re import _parser
from unittest.mock import MagicMock

from inferbus_gateway.http.routes import HttpRoutes

ROUTER = HttpRoutes(MagicMock(), MagicMock(), MagicMock())


def every_route():
    """Each method and path, with 1 for each open part, and the permission that it needs."""
    for pattern, routes in ROUTER.by_pattern.items():
        for path in _texts_of(_parser.parse(pattern)):
            yield from ((method.decode(), path, permission) for method, (permission, _) in routes.items())


def _texts_of(parsed):
    """Every text that a route's pattern takes, with 1 for each of its open parts."""
    choices = []
    for kind, value in parsed:
        match kind.name, value:
            case "LITERAL", _:
                choices.append([chr(value)])
            case "SUBPATTERN", (*_, inner):
                choices.append(_texts_of(inner))
            case "BRANCH", (_, branches):
                choices.append([text for branch in branches for text in _texts_of(branch)])
            case "MAX_REPEAT", (least, _, inner):
                choices.append(["1"] if least else ["", *_texts_of(inner)])
            case _:
                raise AssertionError(f"teach this test {kind}")
    return ["".join(parts) for parts in itertools.product(*choices)]
