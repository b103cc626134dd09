"""The web console. Its files are sent as they are written."""
