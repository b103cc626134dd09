"""Starts and supervises servers and their brokers, and hands each gateway and worker its bus and its registry."""
