"""Files as people save them, read into a model's inputs."""

import argparse
import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.description import Description, Port
from inferbus.mapping.rows import as_tensors, encode_row
from inferbus.protocol.arrays import to_array
from inferbus.system.errors import InferError, SetupError
from inferbus_cli.batch.numbers import parse_number
from inferbus_cli.batch.reading import add_reading_flags, read_columns

TEXT, PRICE = Port("text", "BYTES", (1,)), Port("unit_price", "FP32", (1,))
CLEAN = 'id,text,unit_price\n1,"Café, please",1.5\n2,tea,1234.25\n'
EXPECTED = [["Café, please".encode(), 1.5], [b"tea", 1234.25]]

PARSER = argparse.ArgumentParser()
add_reading_flags(PARSER)


def read(path, content=None, *flags, ports=(TEXT, PRICE)):
    """Each row's values as the model gets them, or else its place and its error."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    model, rows = Description("model", 8, ports, ()), []
    with read_columns(PARSER.parse_args([str(path), *flags]), model) as columns:
        for record in columns.table.records():
            try:
                tensors = as_tensors(model, [encode_row(model, 0, columns.inputs(record))])
                rows.append([value for tensor in tensors for value in to_array(tensor).ravel().tolist()])
            except InferError as error:
                rows.append(f"{record.place}: {error}")
        assert columns.table.count == len(rows)
        assert [r.place for r in columns.table.records(skip=1)] == [r.place for r in columns.table.records()][1:]
    return rows


SAVED = {
    "clean": CLEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": 'id\ttext\tunit_price\r\n1\t"Café, please"\t1.5\r\n2\ttea\t1234.25\r\n'.encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "semicolons": "id;text;unit_price\n1;Café, please;1,5\n2;tea;1.234,25\n",
    "declared": "sep=;\nid;text;unit_price\n1;Café, please;1,5\n2;tea;1 234,25\n",
    "thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "header case": CLEAN.replace("text,unit_price", " TEXT ,Unit Price"),
    "title and blanks": "Orders, by day\n,,\n\n" + CLEAN.replace("2,tea", ",,\n2,tea") + "\n,,\n",
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "typed with spaces": 'id, text, unit_price\n1, "Café, please", 1.5\n2, tea, 1234.25',
    "joined": CLEAN.replace("2,tea", "\ufeffid,text,unit_price\n2,tea"),
}


@pytest.mark.parametrize("style", SAVED)
def test_csv_reads_the_same_however_it_was_saved(tmp_path, style):
    assert read(tmp_path / "IN.CSV", SAVED[style]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message", "flags"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2 .* not UTF-8; .* --encoding cp1252", ["--encoding=cp1252"]),
        ("a.csv", CLEAN.encode("utf-16-le"), "if it is UTF-16", ["--encoding=utf-16-le"]),
        ("a.csv", CLEAN.replace("text", "review"), r"it has \['id', 'review'", ["--column=text=Review"]),
        ("a.csv", CLEAN.partition("\n")[2], "--no-header", ["--no-header", "--column=text=2", "--column=unit_price=3"]),
        ("a.data", CLEAN, "--input-format", ["--input-format=csv"]),
        ("a.csv", CLEAN.replace("id", "text"), "two columns named 'text'", None),
        ("a.csv", b"PK\3\4...", "workbook", None),
        ("a.json", '[\n {"text": "a", "unit_price": 1},\n {"text": "b", "unit_price": 2}\n]', "not JSON Lines", None),
        ("a.parquet", CLEAN, "as Parquet", None),
        ("a.npy", CLEAN, "numpy.save", None),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "cannot read", None),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause_and_a_fix_that_works(tmp_path, name, content, message, flags):
    with pytest.raises(SetupError, match=message):
        read(tmp_path / name, content)
    assert flags is None or read(tmp_path / name, content, *flags) == EXPECTED


def test_utf_16_with_no_mark_is_told_from_a_cell_that_ends_in_nul(tmp_path):
    with pytest.raises(SetupError, match="--encoding utf-16-le"):
        read(tmp_path / "a.txt", ("щи" * 20 + "\n").encode("utf-16-le"), ports=(TEXT,))  # also valid UTF-8
    assert read(tmp_path / "a.csv", "text\ntea\0\n", ports=(TEXT,))[0][0].startswith(b"tea")


def test_a_number_that_could_be_read_two_ways_follows_its_file_or_stops_the_run(tmp_path):
    path, doubtful = tmp_path / "a.csv", "text;unit_price\na;1.250\n"
    with pytest.raises(SetupError, match=r"line 2 .* '1\.250'.*--decimal"):
        read(path, doubtful)
    assert read(path, doubtful, "--decimal=.") == [[b"a", 1.25]]
    assert read(path, doubtful + "b;0,5\n") == [[b"a", 1250], [b"b", 0.5]]
    assert read(path, doubtful.replace(";", ",")) == [[b"a", 1.25]]


def test_bad_rows_of_csv_have_their_lines_and_spare_their_neighbours(tmp_path):
    rows = read(tmp_path / "a.csv", 'text,unit_price\n"two\nlines",1\n"open,2\nb,n/a\nc,3,4\n,5\n"d",(6)\ne,1e99\n')
    assert [rows[0], rows[5]] == [[b"two\nlines", 1], [b"d", -6]]
    causes = {1: "4: a quote", 2: "5: input 'unit_price' is 'n/a'", 3: "6: it has 3 cells", 4: "7: it has no value"}
    assert all(rows[place].startswith(cause) for place, cause in causes.items()), rows
    assert "numbers up to" in rows[6]


def test_a_single_column_needs_no_quotes(tmp_path):
    rows = read(tmp_path / "a.csv", 'Text\na, b; c\n"Good" he said\n"d, e"\ntext\n', ports=(TEXT,))
    assert rows == [[b"a, b; c"], [b'"Good" he said'], [b"d, e"], [b"text"]]


def test_json_lines(tmp_path):
    lines = b'{"text": "a", "unit_price": 1}\r\n\r\n{"Text": 7, "unit_price": "2.5"}\n'
    lines += b'{"text": "\xff"}\n{"text\n{"text": "b"}'
    rows = read(tmp_path / "a.jsonl.gz", gzip.compress(b"\xef\xbb\xbf" + lines))
    assert rows[:2] == [[b"a", 1], [b"7", 2.5]]
    assert [row[:17] for row in rows[2:]] == ["4: it is not vali", "5: '{\"text' is no", "6: it has no valu"]
    assert read(tmp_path / "b.jsonl", '"a"\n"b"', ports=(TEXT,)) == [[b"a"], [b"b"]]


def test_several_columns_or_one_cell_make_a_vector(tmp_path):
    path, ports = tmp_path / "a.csv", (Port("X", "INT64", (-1,)),)
    assert read(path, "a,b,c,d\n1,2,3,4\n", "--column=X=d,a..c", ports=ports) == [[4, 1, 2, 3]]
    assert read(path, "1,2\n3,4\n", "--no-header", ports=ports) == [[1, 2], [3, 4]]
    rows = read(path, f'id,X\n1,"[1, 2]"\n2,[1 2]\n3,1 2\n4,"1,2"\n5,{2**62 + 1}\n6,1.5\n', ports=ports)
    assert rows[:5] == [[1, 2]] * 4 + [[2**62 + 1]] and "whole numbers" in rows[5]


def test_lines_npy_parquet_and_folders(tmp_path):
    assert read(tmp_path / "a.txt", "a, b\r\n\r\n c\r\n".encode("utf-16"), ports=(TEXT,)) == [[b"a, b"], [b" c"]]
    np.save(tmp_path / "a.npy", grid := np.arange(12.0).reshape(3, 2, 2).astype(">f8", order="F"))
    assert read(tmp_path / "a.npy", ports=(Port("X", "FP16", (2, 2)),)) == grid.reshape(3, 4).tolist()
    (parts := tmp_path / "parts").mkdir()
    for number, (text, price) in enumerate(EXPECTED):
        pq.write_table(pa.table({"Text": [text.decode()], "unit_price": [price]}), parts / f"{number}.parquet")
    assert read(parts) == EXPECTED
    (files := tmp_path / "files" / "inner").mkdir(parents=True)
    for name, content in {
        "b.JPG": b"\xff\r\n",
        "a.txt": "é".encode("utf-16"),
        ".DS_Store": b"",
        "Thumbs.db": b"",
    }.items():
        (files / name).write_bytes(content)
    assert read(files.parent, ports=(Port("file", "BYTES", (1,)),)) == [["é".encode()], [b"\xff\r\n"]]


CELLS = st.text('ab ,;|\t"\né', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_any_delimiter(tmp_path_factory, rows, delimiter):
    csv.writer(written := io.StringIO(), delimiter=delimiter).writerows([("other", "text"), *rows])
    path = tmp_path_factory.getbasetemp() / "any.csv"
    assert read(path, written.getvalue(), ports=(TEXT,)) == [[text.encode()] for _, text in rows]


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from([".,", ",.", ", ", ".'", ",\u202f"]))
def test_a_number_survives_any_locale(number, marks):
    written = f"{number:,}".translate(str.maketrans(".,", marks))
    assert parse_number(written, None) == parse_number(written, marks[0]) == float(number)
