"""`inferbus batch`, and the reading and writing of rows for any command.

`reading.read_columns` gives a file's records and their inputs. `output.written` takes a `layout.Line` for each.
"""

SOME_ROWS_FAILED = 3  # the exit status
