"""Notices when what a model is given, or answers, moves away from its baseline."""
