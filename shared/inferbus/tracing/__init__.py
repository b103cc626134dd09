"""What gateways and workers share to trace a request."""
