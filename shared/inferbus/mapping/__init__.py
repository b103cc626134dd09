"""Many rows through one model: `Client.map`."""
