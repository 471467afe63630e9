import codecs
import csv
import gzip
import io

import pytest

import samerun as sr
from samerun._sources.files.schema import unique_names
from samerun._sources.formats.csv.format import Csv, Tsv

from reading import rows, sample_files, whole_batch

CLEAN = "name,n,x\nAnn,1,1.5\nBo,2,2.25\nZoë,3,1234.5\n"
CLEAN_ROWS = [
    {"name": "Ann", "n": 1, "x": 1.5},
    {"name": "Bo", "n": 2, "x": 2.25},
    {"name": "Zoë", "n": 3, "x": 1234.5},
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(*texts, suffix="csv", **options):
        for number, text in enumerate(texts):
            data = text if isinstance(text, bytes) else text.encode()
            (tmp_path / f"{number}.{suffix}").write_bytes(data)
        return sr.read(tmp_path, **options)

    return read


def columns(data):
    samples = rows(data)
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def reference_column(cells):
    for kind in (int, float):
        try:
            return [None if cell in ("", "NA", "N/A") else kind(cell) for cell in cells]
        except ValueError:
            continue
    return [cell or None for cell in cells]


@sample_files("csv")
@pytest.mark.filterwarnings("ignore:.*cp1252")
def test_sample_files_match_pythons_csv_module(path, expected):
    text = path.read_bytes().decode(expected["encoding"].replace("latin-1", "cp1252"))
    table = list(csv.reader(io.StringIO(text, newline=""), delimiter=expected["delimiter"]))
    body = table[expected["header"] :]
    assert len(body) == expected["rows"]
    reference = map(reference_column, zip(*body, strict=True))
    names = unique_names(expected["columns"])
    assert list(columns(sr.read(path)).items()) == list(zip(names, reference, strict=True))


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "decimal commas and tabs": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": 'name,n,x\nAnn,1,"1,5"\nBo,2,"2,25"\nZoë,3,"1234,5"\n',
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": SEMICOLONS.replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace("1234", "1\u00a0234"),
    "excel's hint": "sep=:\r\n" + CLEAN.replace(",", ":"),
    "mark": "\ufeff" + CLEAN,
    "utf-16": codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "rows of separators": CLEAN.replace("Bo", ",,\n,\nBo") + ",,\n,,,,\n",
    "title": "Sales\n" + CLEAN,
    "title with a comma": "Sales, by person\n\n" + CLEAN,
    "title from a spreadsheet": "Sales,,\n,,\nSpring,,\n" + CLEAN,
    "title over semicolons": "Sales, by person\n" + SEMICOLONS,
    "comments": '# a 5" disk\n# one, two, three\n' + CLEAN,
    "many comments": "# more\n" * 300 + CLEAN,
    "header as a comment": "# " + CLEAN,
    "spaces around names and numbers": CLEAN.replace("name,n,x", " name ,n , x").replace(
        ",2,", ", 2 ,"
    ),
    "space after separators": CLEAN.replace(",", ", ").replace("1.5", '"1.5"'),
    "space but not before quotes": CLEAN.replace(",", ", ").replace(" 1.5", '"1.5"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on data": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator on the header": HEADER + ",\n" + BODY,
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "joined files": CLEAN.replace("Bo", f"{HEADER}\nBo").replace("Zoë", '\ufeff"name",n,x\nZoë'),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_give_the_clean_rows(read, text):
    assert repr(rows(read(text))) == repr(CLEAN_ROWS)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (CLEAN.encode("cp1252"), "cp1252"),
        (CLEAN + "Total,,1238.25\n", "row of totals"),
        (CLEAN + "Total,6,\n\nSource: us,,\n", "row of totals"),
        (CLEAN + "\n(3 rows affected)\n", "ends with a note"),
    ],
)
def test_guesses_that_could_be_wrong_come_with_a_warning(read, text, warning):
    with pytest.warns(UserWarning, match=rf"0\.csv .*{warning}"):
        assert rows(read(text)) == CLEAN_ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Go.\tVa !\nRun!\tCours !\nI see.\tJe vois.\n",
        "How are you?\t你好吗\uff1f\nI am well.\t我很好。\nIt rains.\t下雨了。\n",
        "Who wrote it?\tAusten\nWhere is it?\tPeru\nWhat is it?\tSalt\n",
        "joy\ti feel so glad to be here\nfear\ti did not dare to go in\n",
    ],
)
def test_sentences_taken_as_names_come_with_a_warning(read, text):
    first, *others = [line.split("\t") for line in text.splitlines()]
    with pytest.warns(UserWarning, match=r"0\.tsv has a first row with sentences.*header=False"):
        guessed = rows(read(text, suffix="tsv"))
    assert guessed == [dict(zip(first, row, strict=True)) for row in others]
    assert rows(read(text, suffix="tsv", header=True)) == guessed
    whole = rows(read(text, suffix="tsv", header=False))
    assert [list(row.values()) for row in whole] == [first, *others]


@pytest.mark.parametrize(
    "text",
    [
        "source text\ttarget text\nGo.\tVa !\nRun!\tCours !\n",
        "Name\tWhy did you leave?\nAnn\tIt was dull.\nBo\tI moved.\n",
        "Where do you live?\tWhat do you do?\nLima\tCook\nOslo\tNurse\n",
        "No.\tSay why.\n1\tIt was dull.\n2\tI moved.\n",
    ],
)
def test_names_above_sentences_give_no_warning(read, text):
    assert list(columns(read(text, suffix="tsv"))) == text.split("\n")[0].split("\t")


def test_a_short_title_taken_as_names_comes_with_a_warning(read):
    text = "Values,\ntext,category\nhello,greeting\nbye,farewell\n"
    with pytest.warns(UserWarning, match=r"0\.csv .*gaps.*skip_lines="):
        assert list(columns(read(text))) == ["Values", "f1"]
    assert list(columns(read(text, skip_lines=1))) == ["text", "category"]


def test_quotes_escaped_with_a_backslash_come_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"0\.csv .*backslash"):
        assert columns(read('a,b\n1,"say \\"hi\\" now"\n'))["b"] == ['"say \\"hi\\" now"']


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<!DOCTYPE html>\n<html>\n</html>\n", "web page"),
        ('{"a":1,"b":2}\n{"a":3,"b":4}\n', "format='json'"),
        (f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n", "Git LFS"),
    ],
)
def test_what_is_no_table_is_refused(read, text, cause):
    with pytest.raises(ValueError, match=rf"0\.csv .*{cause}"):
        read(text)


def test_a_row_that_is_only_called_total_is_kept(read):
    with pytest.warns(UserWarning, match="not the sum"):
        assert columns(read("firm,n\nBP,1\nEni,2\nTotal,7\n"))["n"] == [1, 2, 7]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2\n3,4\n", {"f0": [1, 3], "f1": [2, 4]}),
        ("a,0.5\nb,1\n", {"f0": ["a", "b"], "f1": [0.5, 1]}),
        ("1,5;2,5\n3,5;4\n", {"f0": [1.5, 3.5], "f1": [2.5, 4]}),
        ("hi,ham\nyo,ham\nok,ham\n", {"f0": ["hi", "yo", "ok"], "f1": ["ham"] * 3}),
        ("2020-01-01,a\n2020-01-02,b", {"f0": ["2020-01-01", "2020-01-02"], "f1": ["a", "b"]}),
        ("#f00,1\n#0f0,2\n", {"f0": ["#f00", "#0f0"], "f1": [1, 2]}),
        ("Title,,\n,,\n1,2,3\n4,5,6\n", {"f0": [1, 4], "f1": [2, 5], "f2": [3, 6]}),
        ("en,de\nyes,ja\n", {"en": ["yes"], "de": ["ja"]}),
        ("Words\n\nen,de\nyes,ja\n", {"en": ["yes"], "de": ["ja"]}),
        ("land,2019,2020\nPeru,1.5,2\n", {"land": ["Peru"], "2019": [1.5], "2020": [2]}),
        (",0,1\n0,5,6\n", {"f0": [0], "0": [5], "1": [6]}),
        ("0,1\n0.5,1.5\n", {"0": [0.5], "1": [1.5]}),
        ("0,1,y\n0.5,1.5,cat\n", {"0": [0.5], "1": [1.5], "y": ["cat"]}),
        (",0,y\n0,5,cat\n", {"f0": [0], "0": [5], "y": ["cat"]}),
        ("a.jpg,cat\nb.JPG,dog\n", {"f0": ["a.jpg", "b.JPG"], "f1": ["cat", "dog"]}),
        ("s3://a/b,hi\ns3://c,yo\n", {"f0": ["s3://a/b", "s3://c"], "f1": ["hi", "yo"]}),
        (
            "file.name,s1\na.jpg,hi\nb.jpg,yo\n",
            {"file.name": ["a.jpg", "b.jpg"], "s1": ["hi", "yo"]},
        ),
        ("tokens\n1 2\n3 4\n", {"tokens": ["1 2", "3 4"]}),
        ("10:30\n11:45\n", {"f0": ["10:30", "11:45"]}),
        ('a,b\n"C:\\",1\n"\\""x",2\n', {"a": ["C:\\", '\\"x'], "b": [1, 2]}),
        ("#,name\n1,a\n", {"#": [1], "name": ["a"]}),
        ("a,a,,b\n1,2,3,4\n", {"a": [1], "a_2": [2], "f2": [3], "b": [4]}),
        ("a,\n1,2\n", {"a": [1], "f1": [2]}),
        ("id,tags\n1,a;b\n2,c;d\n", {"id": [1, 2], "tags": ["a;b", "c;d"]}),
        ('text\n"a, b"\nc; d\n\n""\ntext\n', {"text": ["a, b", "c; d", None, "text"]}),
        ("1\n2\n", {"f0": [1, 2]}),
        ('a,b\n1,"x\r\n\r\ny"\n2, z \n', {"a": [1, 2], "b": ["x\r\n\r\ny", " z "]}),
        ('a,b\n1,5" disk\n2,"Hi" she said\n', {"a": [1, 2], "b": ['5" disk', '"Hi" she said']}),
        ('a\tb\n1\t"x\n2\ty "z\n3\t"w"\n', {"a": [1, 2, 3], "b": ['"x', 'y "z', '"w"']}),
        ('a\tb\n1\t"x\n2\ty"\n3\tz\n', {"a": [1, 3], "b": ["x\n2\ty", "z"]}),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}),
        ('a,b\n"1,234",0.5\n', {"a": [1234], "b": [0.5]}),
    ],
)
def test_layouts_that_need_no_options(read, text, expected):
    assert columns(read(text)) == expected


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1.234;x\n", {"decimal": ","}, {"a": [1234], "b": ["x"]}),
        ("a;b\n1,234;x\n", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ('a,b\n"1,234",x\n', {"decimal": "."}, {"a": [1234], "b": ["x"]}),
        ("a\tb\n3,12\tx\n7\ty\n", {"text_columns": ["a"]}, {"a": ["3,12", "7"], "b": ["x", "y"]}),
        ("a,2000\nb,35\n", {"header": False}, {"f0": ["a", "b"], "f1": [2000, 35]}),
        ("1999,2000\n2001,2002\n", {"header": True}, {"1999": [2001], "2000": [2002]}),
        ("Words\nen,de\nyes,ja\n", {"skip_lines": 1}, {"en": ["yes"], "de": ["ja"]}),
        ("who\nLi, Bo\nNg, Al\n", {"delimiter": "\t"}, {"who": ["Li, Bo", "Ng, Al"]}),
        ("1e+00 2e+00\n3e+00 4e+00\n", {"delimiter": " "}, {"f0": [1, 3], "f1": [2, 4]}),
        ("a:b\nx:2\n", {"delimiter": ":"}, {"a": ["x"], "b": [2]}),
        ("L-1|a\nL-2|b\nL-3|c\n", {"header": False}, {"f0": ["L-1", "L-2", "L-3"], "f1": [*"abc"]}),
        ("0,1,2\n1,0.5,0.25\n", {"header": True}, {"0": [1], "1": [0.5], "2": [0.25]}),
        ("My words,\nen,de\nyes,ja\n", {"skip_lines": 1}, {"en": ["yes"], "de": ["ja"]}),
        ("Sales, by firm\nfirm,n\nBP,1\n", {"skip_lines": 1}, {"firm": ["BP"], "n": [1]}),
        ("a,b\n,$\n1,2\n3,4\n", {"header": True}, {"a": [None, 1, 3], "b": ["$", "2", "4"]}),
        ("a,b\nm,s\n1,2\n3,4\n", {"skip_lines": 1}, {"m": [1, 3], "s": [2, 4]}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, text, options, expected):
    with pytest.raises(ValueError, match=rf"0\.csv.*{next(iter(options))}="):
        read(text)
    assert columns(read(text, **options)) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2", "+3"], [1, -2, 3]),
        (["1", "2", ".5", "1e3", "1.234"], [1.0, 2.0, 0.5, 1000.0, 1.234]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1", "", "NA", "#N/A"], [1, None, None, None]),
        (["1", "NaN", "-inf"], [1.0, "NaN", float("-inf")]),
        (["true", "FALSE", "NA"], [True, False, None]),
        ([str(2**63 - 1), str(-(2**63))], [2**63 - 1, -(2**63)]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["0.5", str(2**53)], [0.5, 2.0**53]),
        (["", ""], [None, None]),
        (["", "NA", "DE"], [None, "NA", "DE"]),
        *[
            (cells, cells)
            for cells in (
                ["NA", "NA"],
                ["12", "007"],
                ["1.5", "-01.5"],
                ["1", "1.50", "NA", "late"],
                ["1", str(2**64)],
                ["-1", str(2**63)],
                ["0.5", str(2**53 + 1)],
                ["1", "0x1F"],
                ["1", "1-2", "-"],
                ["1", "12e999"],
                ["1", "+4930123456"],
                ["1", "true"],
                ["101 202", "303"],
                ["192.168.100.200", "10.100.200.250"],
                ["2024-01-02", "2024-01-03"],
            )
        ],
    ],
    ids=str,
)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_columns_type_comes_from_all_of_its_cells(read, cells, expected, is_sharded):
    lines = [f"k,{cell}\n" for cell in cells]
    texts = [f"key,v\n{text}" for text in (lines if is_sharded else ["".join(lines)])]
    assert repr(columns(read(*texts))["v"]) == repr(expected)


def test_one_column_of_tsv_may_hold_commas(read):
    assert columns(read("text\nWell, yes\nNo, never\n", suffix="tsv")) == {
        "text": ["Well, yes", "No, never"]
    }


def test_an_empty_column_survives_a_bad_row(read):
    assert read("a,b\n1,\n2\n3,\n")[2] == {"a": 3, "b": None}


def test_shards_may_be_empty_or_differ_in_order_and_dialect(read):
    data = read(HEADER, "", "\n\n", CLEAN, "x;name;n\n0,5;Al;4\n")
    assert rows(data) == [*CLEAN_ROWS, {"name": "Al", "n": 4, "x": 0.5}]


def test_a_header_that_comes_again_in_another_order_is_refused(read):
    with pytest.raises(ValueError, match=r"0\.csv has its header again in another order"):
        read(CLEAN + "name,x,n\nAl,0.5,4\n")


def test_other_columns_cannot_make_a_file_ambiguous(read):
    assert rows(read("a;b\n1.234;5\n", columns=["b"])) == [{"b": 5}]


def test_a_text_column_must_exist(read):
    with pytest.raises(ValueError, match=r"text_columns= names 'm'.*0\.csv"):
        read(CLEAN, text_columns=["m"])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"x,y", "it has 2 fields instead of 3"),
        (b"x,y,z,", "it has 4 fields instead of 3"),
        (b'x,y,"z', "it opens a quote that is not closed"),
        (b"x,y,\xff", "it is not valid UTF-8"),
    ],
)
def test_a_bad_row_keeps_its_number_and_shapes_no_type(read, line, reason):
    text = CLEAN.encode().replace(b"Bo", b"\n,,\n" + line + b'\n"Bo"')
    data = read(text, encoding="utf-8")
    assert [data[0], data[2], data[3]] == CLEAN_ROWS
    assert whole_batch(data.select([0, 2]))["n"].dtype == "int64"
    with pytest.raises(sr.SampleError, match=rf"row 1 .*0\.csv: {reason}"):
        data[1]


@pytest.mark.parametrize(
    ("head", "kinds"),
    [
        (CLEAN, [Csv]),
        (SEMICOLONS, [Csv]),
        (CLEAN.replace(",", "\t"), [Tsv]),
        ("Well, yes\nNo, never\nOh, dear\n", []),
        ('{"a":1,"b":2}\n' * 3, []),
        ("one\ntwo\n", []),
        ("", []),
    ],
)
def test_only_clear_tables_are_recognised_by_content(head, kinds):
    assert [kind for kind in (Csv, Tsv) if kind.recognises(head.encode())] == kinds


@pytest.mark.parametrize(("name", "way_out"), [("a.csv.bz2", "Unpack it"), ("a.XLSX", "as CSV")])
def test_other_archives_and_spreadsheets_get_a_way_out(tmp_path, name, way_out):
    (tmp_path / name).write_bytes(bytes(range(40)))
    with pytest.raises(ValueError, match=way_out):
        sr.read(tmp_path)
