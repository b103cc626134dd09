"""`--gateways`: several processes that act as one server. A coordinator owns the ports, and keeps them in step."""
