"""The parts of `inferbus bench race` and `growth`."""
