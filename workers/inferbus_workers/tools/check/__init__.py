"""Checks models without serving them, by the rules that a server applies when it loads them."""
