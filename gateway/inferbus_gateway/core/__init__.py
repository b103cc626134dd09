"""What a gateway does with a request, whichever transport brought it."""
