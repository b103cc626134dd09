"""What a gateway does with a request, whichever transport brought it: admission, inference and control actions."""
