import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._sources.files.options import Options
from samerun._sources.formats.csv import format as format_module
from samerun._sources.formats.csv import syntax, values
from samerun._sources.formats.csv.syntax import Dialect
from samerun._sources.opening import open_files
from samerun._storage.limits import LimitError

from reading import fuzz, rows

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def parse(data, dialect, width, chunk_bytes):
    """Return each row's cells, or None for a bad one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(syntax, "CHUNK_BYTES", chunk_bytes)
        return [
            None if row.pop("reason") else list(row.values())
            for chunk in syntax.parse_chunks(
                lambda a, b: data[a:b], range(len(data)), dialect, width, 1 << 20, "file"
            )
            for row in chunk.table.to_pylist()
        ]


@seeded
@given(
    st.lists(
        st.lists(st.text('ab,;\t"\r\n é\0\ufeff\ufdd0\ufdd2', max_size=20), min_size=2, max_size=2)
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([3, 40, 10_000]),
)
def test_what_pythons_csv_module_writes_comes_back(table, delimiter, quoting, chunk_bytes):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(table)
    assert parse(text.getvalue().encode(), Dialect(delimiter), 2, chunk_bytes) == table


@seeded
@given(
    st.lists(st.sampled_from([b"a", b",", b'"', b',"', b'"\n', b"\n", b"\r", b" ", b"\xff"])),
    st.builds(Dialect, st.just(","), st.booleans(), st.booleans()),
    st.integers(1, 3),
)
def test_any_text_gives_the_same_rows_wherever_it_is_cut(parts, dialect, width):
    data = b"".join(parts)
    whole = parse(data, dialect, width, 10_000)
    assert [parse(data, dialect, width, size) for size in (1, 5, 11)] == [whole] * 3


@seeded
@given(st.lists(st.text("0123456789-+.eE", min_size=1, max_size=6), min_size=1, max_size=2))
def test_numbers_are_pythons_or_stay_text(cells):
    numbers = values.numbers(values.texts(cells), ".")
    if numbers is None:
        assert not all(map(values.is_number, cells)) or "e" in "".join(cells).lower()
    else:
        assert numbers.to_pylist() == list(map(float, cells))
        assert all(map(values.is_number, cells))


def test_zero_bytes_in_long_fields_hide_no_delimiter():
    table = [["x" * (20 + n % 16) + "\0", "y" * (20 + n % 7) + "\0"] for n in range(20_000)]
    for line in ("{},{}\n", '"{}","{}"\n'):
        data = "".join(line.format(*row) for row in table).encode()
        assert (
            parse(data, Dialect(","), 2, 1 << 20) == table
        ) is True  # A diff would take minutes.


def test_rows_and_types_hold_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(syntax, "CHUNK_BYTES", 64)
    monkeypatch.setattr(format_module, "BLOCK_BYTES", 200)
    table = [[n, f'line\n"{n}",', n, f"{n}.0"] for n in range(99)] + [[99, "x", 0.5, "late"]]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([list("abcd"), *table, ["Total", "", 4851.5, ""], *[[]] * 300])
    with pytest.warns(UserWarning, match="row of totals"):
        data = sr.read(tmp_path / "a.csv")
    expected = [{"a": a, "b": b, "c": float(c), "d": d} for a, b, c, d in table]
    assert repr(rows(data)) == repr(expected)


@pytest.mark.parametrize("start", [b"1,", b'1,"\n'])
def test_a_row_past_the_limit_is_refused_before_its_end(start):
    data, stops = start + b"x" * 100_000, []

    def read(start, stop):
        stops.append(stop)
        return data[start:stop]

    with pytest.raises(LimitError, match=r"a\.csv has a row past the limit"):
        list(syntax.parse_chunks(read, range(len(data)), Dialect(","), 2, 5000, "a.csv"))
    assert max(stops) == 5000


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("delimiter", ",;\t")
def test_damaged_files_give_rows_or_an_error_that_names_them(tmp_path, delimiter):
    body = "".join(f'{n},"é\n""{n}""",{n}.5,true\r\n' for n in range(12))
    text = f"Title\n\nid,text,x,flag\n{body}Total,,72,\n".replace(",", delimiter)
    assert fuzz(text.encode(), tmp_path / "a.csv", count=30) == {"read", "refused"}


def test_a_run_of_empty_lines_is_passed_in_one_step():
    found = syntax.records(b"a\r\n" + b"\r\n\n" * 1000 + b"b", Dialect(","), 0, True)
    assert [record.cells for record in found] == [[b"a"], [b""], [b"b"]]


@pytest.mark.parametrize("odd", ["", 'an "odd" quote', "one,more"])
def test_a_wide_table_has_the_same_blocks_from_fewer_calls(tmp_path, monkeypatch, odd):
    monkeypatch.setattr(syntax, "CHUNK_BYTES", 100)
    table = [f'{n},"line\n{n}",{n}.5,{odd if n == 77 else "x"}\n' for n in range(200)]
    found, calls, add = [], [], values.CsvColumn.add
    monkeypatch.setattr(values.CsvColumn, "add", lambda *given: calls.append(1) or add(*given))
    for size in 1, 250:
        for module in syntax, format_module:
            monkeypatch.setattr(module, "BLOCK_BYTES", 450)
        monkeypatch.setattr(format_module, "_BYTES_PER_COLUMN", size)
        (path := tmp_path / f"{size}.csv").write_text("a,b,c,d\n" + "".join(table))
        files = open_files(path, None, Options())
        found.append((files.boundaries().tolist(), files.column_types(), len(calls)))
        calls.clear()
    assert found[0][:2] == found[1][:2]
    assert len(found[0][0]) > 8
    assert found[1][2] * 8 < found[0][2]


@pytest.mark.parametrize(("row", "price"), [(1, 1234), (40, 1.234), (99, 1.234)])
def test_a_minus_sign_makes_commas_decimal_only_in_its_chunk(tmp_path, monkeypatch, row, price):
    monkeypatch.setattr(syntax, "CHUNK_BYTES", 200)
    cells = ["3,12", *["7"] * 99]
    cells[row] = "-5"
    (path := tmp_path / "a.tsv").write_text("x\tprice\n" + "".join(f"{c}\t1.234\n" for c in cells))
    assert sr.read(path, columns=["price"])[0] == {"price": price}
