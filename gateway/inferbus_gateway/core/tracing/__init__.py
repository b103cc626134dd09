"""Chooses the requests to trace, and records their traces."""
