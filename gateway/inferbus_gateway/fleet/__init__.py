"""What the gateway shows of the fleet and asks of it: status, drift, rollouts and scaling to zero."""
