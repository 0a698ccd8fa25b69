"""A file gives the clean file's answers, or a message that names the cause."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortserve.app.bulk.columns import Columns
from ortserve.app.bulk.inputs import open_source
from ortserve.app.bulk.inputs.window import WindowLimit, values_of
from ortserve.app.bulk.job import BulkJob
from ortserve.app.errors import UserError
from tests.bulk.files import WEIGHTS, features, predict, read_array, read_rows, write_features

X = np.array([[1.5, 2, 3, 4], [-0.25, 6, 7, 8]], np.float32)
ROWS = "007,1.5,2,3,4\nb,-0.25,6,7,8\n"
CSV = "id,a,b,c,d\n" + ROWS
GERMAN = CSV.replace(",", ";").replace(".", ",")
JSONL = '{"id":"007","x":[1.5,2,3,4]}\n{"id":"b","x":[-0.25,6,7,8]}\n'


def run(model, tmp_path, name, content, **options):
    source = tmp_path / name
    source.write_bytes(content if isinstance(content, bytes) else content.encode())
    said = predict(model, source, tmp_path / "out.jsonl", **options)
    return read_rows(tmp_path / "out.jsonl"), said


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("in.csv", CSV, {}),
        ("IN.CSV", CSV.rstrip(), {}),
        ("in.csv", CSV.replace(",", ";"), {}),
        ("in.csv", GERMAN, {}),
        ("in.csv", GERMAN.replace(";", "\t"), {}),
        ("in.tsv", CSV.replace(",", "\t"), {}),
        ("in.csv", CSV.replace(",", ":"), {"delimiter": ":"}),
        ("in.csv", "\ufeff" + CSV.replace("\n", "\r\n"), {}),
        ("in.csv", CSV.replace("\n", "\r"), {}),
        ("in.csv", "\n" + CSV.replace("\n", "\n\n  \n,,,,\n"), {}),
        ("in.csv", "Scores, second quarter\n\n" + CSV, {}),
        ("in.csv", "Scores 2024;;;;\nExported;today;;;\n;;;;\n" + GERMAN, {}),
        ("in.csv", "sep=;\n" + GERMAN, {}),
        ("in.csv", "ID,A,B,C,D\n" + ROWS, {}),
        ("in.csv", " id , a, b, c, d\n007, 1.5, 2 ,3,4e0\nb, \u22120.25,+6,7,8\n", {}),
        ("in.csv", re.sub(r"[^,\n]+", r'"\g<0>"', CSV), {}),
        ("in.csv", CSV.replace("\n", ",\n"), {}),
        ("in.csv", "id,a,b,c,d\n" + ROWS.replace("\n", ",,\n"), {}),
        ("in.csv", ",a,b,c,d,id\n0,1.5,2,3,4,007\n1,-0.25,6,7,8,b\n", {}),
        ("in.csv", 'id,a,note,b,c,d\n007,1.5,"x,\n""y""",2,3,4\nb,-0.25,5" nail,6,7,8\n', {}),
        ("in.csv", "d,c,b,a,id\n4,3,2,1.5,007\n8,7,6,-0.25,b\n", {"columns": tuple("abcd")}),
        ("in.csv", 'X,id\n"[1.5, 2, 3, 4]",007\n"[-0.25,6,7,8]",b\n', {}),
        ("in.csv", "id,0,1,2,3\n" + ROWS, {"header_line": 1}),
        ("in.csv", CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("in.jsonl", JSONL, {}),
        ("in.ndjson", "\ufeff" + JSONL.replace("\n", "\r\n\r\n"), {}),
        ("in.jsonl", JSONL.replace('"x"', '"X"', 1).replace("id", "Id"), {}),
        ("in.jsonl", '{"x":["1.5",2,3,4],"id":"007","z":NaN}\n' + JSONL.split()[1], {}),
        (
            "in.jsonl",
            '{"id":"007","a":1.5,"b":2,"c":3,"d":4}\n{"d":8,"c":7,"B":6,"a":-0.25,"id":"b"}',
            {},
        ),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_answers(model, tmp_path, name, content, options):
    rows, _ = run(model, tmp_path, name, content, keep=("id",), **options)
    expected = zip(["007", "b"], (X @ WEIGHTS).tolist(), strict=True)
    assert rows == [{"id": key, "y": y} for key, y in expected]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "1.5,2,3,4\n5,6,7,8\n", "--header-line 0"),
        ("in.csv", ROWS, "--header-line 0"),
        ("in.csv", '"[1,2,3,4]"\n"[5,6,7,8]"\n', "--header-line 0"),
        ("in.csv", "true,nan,\u22121,inf\n1,2,3,4\n", "--header-line 0"),
        ("in.csv", "Scores; x\nid;x\na;[1,2,3,4]\n", "could be line 1 or line 2"),
        ("in.csv", "X\nid;x\na;[1,2,3,4]\n", "could be line 1 or line 2"),
        *[
            ("in.csv", f'a,b,c,d,label\n1,"{cell}",3,4,0\n', "5 are numeric")
            for cell in ("2%", "$2.50", "1,234.5", "1\u202f234", "2 kg")
        ],
        ("in.csv", "a,b,c,d\n1,2,3,4\n1,2,3\n", r"row 1 \(line 3\): it has 3 cells"),
        ("in.csv", "a,b,c,d\n1,2,3,4\n1,5,2,3,4\n", r"row 1 \(line 3\): it has 5 cells"),
        ("in.csv", "a,b,c,d\n1,2,3,4\n1,,3,4\n", "column 'b' has a missing value"),
        ("in.csv", "a,b,c,d\n1,2,3,4\n1,0x10,3,4\n1,2,3,4\n", "'0x10', which is not a plain"),
        ("in.csv", 'a,b,c,d\n"1,5",2,3,4\n', "the decimal mark is '.'"),
        ("in.csv", "a;b;c;d\n1.234;2;3;4\n", "fraction or thousands: pass --decimal"),
        ("in.csv", "a;b;c;d\n1,5;1.234;3;4\n", "the decimal mark is ','"),
        ("in.csv", "a,b,c,d\n1e50,2,3,4\n", "FP32 cannot represent"),
        ("in.csv", "f1,f0,f2,f3\n1,2,3,4\n", "not in the order of their numbers"),
        ("in.csv", "id,a,b,c\n1,2,3,4\n", "takes 4 numbers a row.* 3 are numeric"),
        ("in.csv", "a,b,c,d,label\n1,2,3,4,0\n", "--columns.* 5 are numeric"),
        ("in.csv", "a,a,c,d\n1,2,3,4\n", "more than one column named 'a'"),
        ("in.csv", CSV + CSV, "row 2 .* repeats the header"),
        ("in.csv", 'a,b,c,d,n\n1,2,3,4,"x\n5,6,7,8,y\n', "line 2 do not pair up"),
        ("in.csv", CSV.encode("utf-16"), "--encoding utf-16"),
        ("in.csv", CSV.encode("utf-16-le"), "--encoding utf-16"),
        ("in.csv", CSV.replace("b", "é").encode("cp1252"), "--encoding cp1252"),
        ("in.jsonl", "My export\n" + JSONL, r"row 0 \(line 1\): the line is not JSON"),
        ("in.jsonl", '[{"x":[1,2,3,4]},{"x":[1,2,3,4]}]', "array of objects"),
        ("in.jsonl", '{\n"x": [1,2,3,4]\n}\n', "one whole row on each line"),
        ("in.jsonl", JSONL + '{"x":[1,2,3,4],"x":[4,3,2,1]}', "the key 'x' twice"),
        ("in.jsonl", JSONL + '{"x":[1,2,3]}', r"row 2 .*shape \[3\] does not fit"),
        ("in.jsonl", JSONL + '{"x":[1,2,null,4]}', "missing value"),
        ("in.jsonl", JSONL + '{"x":[1,2,{},4]}', "not a number"),
        ("in.jsonl", JSONL + '{"x":[1,2', "row 2 .* not JSON"),
        ("in.npy", "a,b\n", "cannot read"),
        ("in.npz", "a,b\n", "cannot read"),
        ("in.parquet", "a,b\n", "cannot read"),
        ("in.xlsx", "", "must end in one of"),
    ],
)
def test_anything_else_is_refused_with_its_cause(model, tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        run(model, tmp_path, name, content)
    assert not (tmp_path / "out.jsonl").exists()


def test_the_mapping_and_what_was_skipped_are_printed(model, tmp_path):
    _, said = run(model, tmp_path, "in.csv", f"Title\n{CSV}\nTotal,1.25,8,10,12\n")
    assert "Input 'x' <- columns, in this order: 'a', 'b', 'c', 'd'" in said
    assert "the file's order. If the model's is another, give it with --columns" in said
    assert "line 2 is the header" in said
    assert "1 skipped" in said
    assert "line 6 looks like a total" in said


@pytest.mark.parametrize(
    "content",
    [
        'text\n"Hello, world"\n"a, b; c"\n',
        "text\nHello, world\na, b; c\n",
        'My notes\n\ntext\n"Hello, world"\n"a, b; c"\n',
        'id;text\n1;Hello, world\n2; "a, b; c"\n',
        "id\ttext\n1\t Hello, world\n2\ta, b; c\n",
    ],
)
def test_marks_inside_text_do_not_split_it(tmp_path, content):
    path = tmp_path / "in.csv"
    path.write_text(content)
    source = open_source(BulkJob(model="m", input=path, output=path), ["text"])
    [window] = source.read(range(source.rows), ["text"], WindowLimit(9, 1 << 20))
    assert values_of(window.columns["text"]) == ["Hello, world", "a, b; c"]


@pytest.mark.parametrize(
    ("name", "content", "options", "x"),
    [
        ("in.csv", "1,2,3,4\n", {"header_line": 0}, [1, 2, 3, 4]),
        ("in.csv", "a;b;c;d\n1,250;2;3;4\n", {"decimal": ","}, [1.25, 2, 3, 4]),
        ("in.csv", "a,b,c,d\n1,,3,4\n", {"empty_as_nan": True}, [1, np.nan, 3, 4]),
        ("in.jsonl", "[1,2,3,Infinity]\n", {}, [1, 2, 3, np.inf]),
    ],
)
def test_an_option_settles_what_the_file_does_not(model, tmp_path, name, content, options, x):
    [row], _ = run(model, tmp_path, name, content, **options)
    np.testing.assert_array_equal(row["y"], np.array(x) @ WEIGHTS)


@pytest.mark.parametrize("empty", [",,,", '"","","",""', "\t\t\t"])
def test_a_row_of_missing_numbers_keeps_its_place_if_they_are_allowed(model, tmp_path, empty):
    mark = "\t" if "\t" in empty else ","
    content = "a,b,c,d\n1,2,3,4\n{}\n\n5,6,7,8\n".replace(",", mark).format(empty)
    rows, _ = run(model, tmp_path, "in.csv", content, empty_as_nan=True)
    np.testing.assert_array_equal([row["y"][0] for row in rows], [4321, np.nan, 8765])


def test_rows_that_stray_quotes_swallow_are_pointed_out(model, tmp_path):
    content = 'note,a,b,c,d\n"Great,1,2,3,4\nso good",5,6,7,8\n'
    assert "quotes join lines 2 to 3" in run(model, tmp_path, "in.csv", content)[1]


@pytest.mark.parametrize("key", [2**64 + 1, -(2**63) - 1])
def test_a_long_id_is_kept_to_the_digit(model, tmp_path, key):
    [row], _ = run(model, tmp_path, "in.jsonl", f'{{"id": {key}, "x": [1,2,3,4]}}', keep=("id",))
    assert row["id"] == key


@pytest.mark.parametrize("store", [np.asfortranarray, lambda x: x.astype(">f8")])
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_arrays_are_read_in_any_memory_order(model, tmp_path, store, suffix):
    x = features(50)
    stored = store(x)
    source = write_features(tmp_path / f"in{suffix}", stored)
    predict(model, source, tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), x @ WEIGHTS, atol=1e-3)


def test_damaged_and_pickled_arrays_are_refused(model, tmp_path):
    source = write_features(tmp_path / "in.npy", features(9))
    source.write_bytes(source.read_bytes()[:-1])
    with pytest.raises(UserError, match="too short for the 9 rows"):
        predict(model, source, tmp_path / "out.npy")
    np.save(source, np.array([{}]))
    with pytest.raises(UserError, match="pickled"):
        predict(model, source, tmp_path / "out.npy")
    np.savez(tmp_path / "in.npz", x=features(3), id=np.arange(4))
    with pytest.raises(UserError, match="'x' has 3, 'id' has 4"):
        predict(model, tmp_path / "in.npz", tmp_path / "out.npy")


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.list_(pa.float32(), 4)])
def test_parquet_lists_feed_an_input_and_kept_columns_keep_their_type(model, tmp_path, kind):
    x = features(40)
    when = pa.array(range(40), pa.timestamp("ns"))
    label = pa.array(["p", "q"] * 20).dictionary_encode()
    table = pa.table({"x": pa.array(x.tolist(), kind), "when": when, "label": label})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=7)
    for name in ("out.parquet", "out.jsonl"):
        predict(model, tmp_path / "in.parquet", tmp_path / name, keep=("when", "label"))
    written = pq.read_table(tmp_path / "out.parquet")
    assert written["when"].combine_chunks() == when
    assert written["label"].to_pylist() == ["p", "q"] * 20
    assert read_rows(tmp_path / "out.jsonl")[39]["when"] == "1970-01-01 00:00:00.000000039"
    np.testing.assert_allclose(read_array(tmp_path / "out.jsonl"), x @ WEIGHTS, atol=1e-3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.text(' a,;"\n\té\ufeff\u2028\\', max_size=6), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.integers(1, 4),
)
def test_any_text_survives_csv_in_windows_of_any_size(tmp_path_factory, texts, delimiter, size):
    path = tmp_path_factory.getbasetemp() / "texts.csv"
    quoted = ['"' + text.replace('"', '""') + '"' for text in texts]
    lines = [f"text{delimiter}id", *(f"{cell}{delimiter}{n}" for n, cell in enumerate(quoted))]
    path.write_text("\n".join(lines))
    source = open_source(BulkJob(model="m", input=path, output=path), ["text"])
    windows = source.read(range(source.rows), ["text"], WindowLimit(size, 1 << 20))
    assert [text for window in windows for text in values_of(window.columns["text"])] == texts


def test_the_first_text_of_a_file_with_no_header_is_not_taken_for_one(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("apple\npear\n")
    job = BulkJob(model="m", input=path, output=path)
    with pytest.raises(UserError, match=r"has 'apple'.*--header-line"):
        Columns(open_source(job), job).for_text(["text"])
    job = BulkJob(model="m", input=path, output=path, header_line=0)
    assert Columns(source := open_source(job), job).for_text(["text"]) == "1"
    assert source.rows == 2
