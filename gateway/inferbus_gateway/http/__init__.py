"""HTTP/1.1, the table of routes in `routes.py`, their handlers, and the OpenAPI document that is made from them."""
