"""One log format for every process."""

import logging


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Only a record's first line starts at the margin, so users' text cannot pass for another record.
        return "\n    ".join(super().format(record).splitlines())


def add_stderr_handler(logger: logging.Logger, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
