"""Starts, wires and supervises servers and their brokers."""
