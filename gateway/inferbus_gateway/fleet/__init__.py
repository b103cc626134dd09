"""What the gateway shows of the fleet, and asks of it."""
