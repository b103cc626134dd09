"""Which columns feed which inputs, and which are carried through to the output."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from inferbus.description import Description, Port
from inferbus.system.errors import SetupError, invalid, quoted
from inferbus_cli.batch.numbers import ambiguity, find_decimal_mark, holds_one, parse_cell
from inferbus_cli.batch.tables import Record, Table, folded


def read_choices(arguments: Sequence[str], model: Description) -> dict[str, str]:
    """The values of --column, by input."""
    names, choices = [port.name for port in model.inputs], {}
    for argument in arguments:
        name, equals, columns = argument.partition("=")
        if not equals and (sole := model.sole_input):
            name, columns = sole.name, argument
        if name not in names or not columns:
            raise SetupError(
                f"--column is {quoted(argument)}; expected INPUT=COLUMN, with INPUT one of {quoted(names)}"
            )
        choices[name] = columns
    return choices


def expected_columns(model: Description, choices: dict[str, str]) -> list[str]:
    named = [choices.get(port.name, port.name) for port in model.inputs if port.name in choices or not port.optional]
    return [end for each in named for part in each.split(",") for end in part.split("..")]


class Columns:
    def __init__(
        self, table: Table, model: Description, choices: dict[str, str], decimal: str | None, keep_inputs: bool
    ) -> None:
        self.table = table
        self.sources = {port: found for port in model.inputs if (found := self._sources(port, model, choices))}
        # Lines of JSON may each spell a key their own way.
        self._spellings = {
            name: [name, *(other for other in table.columns if other != name and folded(other) == folded(name))]
            for names in self.sources.values()
            for name in ([] if table.all_text else names)
        }
        used = set() if keep_inputs else {name for names in self.sources.values() for name in names}
        self.carried_names = [name for name in table.columns if name not in used]
        self.decimal = decimal or (self._find_decimal() if table.all_text else None)

    def inputs(self, record: Record) -> dict[str, Any]:
        """The values of one row, by input. Raises `InferError`."""
        if record.problem:
            raise invalid(record.problem)
        inputs = {}
        for port, names in self.sources.items():
            values = [self._value(port, record.values, name, len(names) == 1) for name in names]
            missing = [name for name, value in zip(names, values, strict=True) if value is None]
            if not missing:
                inputs[port.name] = values[0] if len(values) == 1 else values
            elif not (port.optional and len(missing) == len(names)):
                raise invalid(f"it has no value in {quoted(missing[0])}, which input {quoted(port.name)} needs")
        return inputs

    def carried(self, record: Record) -> dict[str, Any]:
        values = record.values
        return {name: values[name] for name in self.carried_names if name in values}

    def _value(self, port: Port, values: dict[str, Any], name: str, alone: bool) -> Any:
        value = values.get(name)
        if name not in values:
            value = next((values[other] for other in self._spellings.get(name, ()) if other in values), None)
        if not isinstance(value, str):
            return value
        if port.datatype != "BYTES":
            return parse_cell(port, value, self.decimal, alone) if value.strip() else None
        if not value and self.table.all_text:  # as in the row of totals under a table
            return None
        return _listed_texts(value) if alone and math.prod(map(abs, port.dims)) > 1 else value

    def _sources(self, port: Port, model: Description, choices: dict[str, str]) -> list[str]:
        table = self.table
        if not (table.count or table.columns):
            return []
        if choice := choices.get(port.name):
            if whole := self._named(choice):
                return [whole]
            return [name for part in choice.split(",") for name in self._range(part)]
        only_unnamed = port == model.sole_input and table.unnamed
        if (name := self._named(port.name)) and not (only_unnamed and table.columns[0] in ("line", "row", "file")):
            return [name]
        if only_unnamed:
            return list(table.unnamed)
        if port.optional:
            return []
        headless = ", or --no-header if its first row is data" if table.all_text and not table.unnamed else ""
        raise SetupError(
            f"{table.path} has no column for input {quoted(port.name)} of model {quoted(model.name)}; it has "
            f"{quoted(table.columns)}. Pass --column {port.name}=COLUMN{headless}"
        )

    def _range(self, part: str) -> list[str]:
        columns, ends = self.table.columns, []
        for end in [part] if self._named(part) else part.split("..", 1):
            if (name := self._named(end)) is None:
                raise SetupError(f"{self.table.path} has no column {quoted(end)}; it has {quoted(columns)}")
            ends.append(columns.index(name))
        if ends[0] > ends[-1]:
            raise SetupError(f"the range {quoted(part)} runs backwards; the columns are {quoted(columns)}")
        return columns[ends[0] : ends[-1] + 1]

    def _named(self, name: str) -> str | None:
        if name in self.table.columns:
            return name
        alike = [column for column in self.table.columns if folded(column) == folded(name)]
        if len(alike) > 1 and self.table.all_text:
            raise SetupError(f"{quoted(name)} could be any of the columns {quoted(alike)}; choose one with --column")
        return alike[0] if alike else None

    def _find_decimal(self) -> str | None:
        mark, doubtful = find_decimal_mark(self._number_cells(), self.table.delimiter)
        if doubtful:
            line = next(r.place for r in self.table.records() if any(doubtful in str(v) for v in r.values.values()))
            raise SetupError(f"line {line} of {self.table.path} has {ambiguity(doubtful)}")
        return mark

    def _number_cells(self) -> Iterator[str]:
        """Where commas divide a file's cells, they also divide the numbers of an input that may have several."""
        likely = "," if self.table.delimiter not in (",", "") else None
        numeric = [(port, names) for port, names in self.sources.items() if port.datatype != "BYTES"]
        for record in self.table.records() if numeric else ():
            for port, names in numeric:
                cells = (str(record.values.get(name, "")) for name in names)
                yield from (cell for cell in cells if len(names) > 1 or holds_one(port, cell, likely))


def _listed_texts(cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return cell
