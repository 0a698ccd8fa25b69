"""Folders of Parquet files and compressed text in, and CSV for a spreadsheet out."""

import gzip
import json
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ortserve.app.bulk.job import Shard
from ortserve.app.bulk.merge import merge_shards
from ortserve.app.errors import UserError
from tests.bulk.files import WEIGHTS, features, linear, predict, read_cells, read_rows
from tests.graphs import save
from tests.serving import ortserve

X = features(30)
CITIES = ["São Paulo", "a/b", None] * 10


@pytest.fixture
def dataset(tmp_path):
    table = pa.table({"id": range(30), "x": X.tolist(), "city": CITIES})
    pq.write_to_dataset(table, tmp_path / "table", partition_cols=["city"])
    (tmp_path / "table/_temporary").mkdir()
    pq.write_table(table, tmp_path / "table/_temporary/part-0.parquet")
    (tmp_path / "table/_SUCCESS").touch()
    return tmp_path / "table"


def test_a_partitioned_table_is_read_in_shards_with_its_partition_column(model, dataset, tmp_path):
    output = tmp_path / "out.parquet"
    for index in range(4):
        predict(model, dataset, output, keep=("id", "city"), shard=Shard(index, 4))
    merge_shards([], output, overwrite=False)
    rows = sorted(read_rows(output), key=lambda row: row["id"])
    assert [(row["id"], row["city"]) for row in rows] == list(enumerate(CITIES))
    np.testing.assert_allclose([row["y"] for row in rows], X @ WEIGHTS, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("broken.parquet", "cannot read .*broken.parquet"),
        ("other.parquet", "not parts of one table: only one has .*'z'"),
        ("_delta_log/0.json", "holds a Delta, Iceberg or Hudi table"),
        ("inner/_delta_log/0.json", "holds a Delta, Iceberg or Hudi table"),
        (".hoodie/hoodie.properties", "holds a Delta, Iceberg or Hudi table"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(model, dataset, tmp_path, name, words):
    (dataset / name).parent.mkdir(parents=True, exist_ok=True)
    (dataset / name).write_text("{}")
    if name == "other.parquet":
        pq.write_table(pa.table({"z": [1]}), dataset / name)
    with pytest.raises(UserError, match=words):
        predict(model, dataset, tmp_path / "out.jsonl")


def test_the_output_may_not_join_the_table(model, dataset):
    with pytest.raises(UserError, match="would become a part of the input"):
        predict(model, dataset, dataset / "out.parquet")


def test_a_changed_part_makes_another_input(model, dataset, tmp_path):
    predict(model, dataset, tmp_path / "out.csv", shard=Shard(0, 2))
    part = next(dataset.glob("city=S*/*.parquet"))
    pq.write_table(pq.ParquetFile(part).read()[::-1], part)
    with pytest.raises(UserError, match="comes from another input"):
        predict(model, dataset, tmp_path / "out.csv", shard=Shard(0, 2))


@pytest.mark.parametrize(("cut", "words"), [(slice(-9), "ended before"), (slice(2, None), "gzip")])
def test_a_damaged_gzip_file_is_one_message(model, tmp_path, cut, words):
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(b"a,b,c,d\n1,2,3,4\n")[cut])
    with pytest.raises(UserError, match=f"cannot read .*{words}"):
        predict(model, tmp_path / "in.csv.gz", tmp_path / "out.csv")


def test_no_cell_is_a_formula_and_all_other_text_is_as_it_came(model, tmp_path):
    formulas = ["=1+1", "+49 30 1", "-2+3", "@SUM(A1)", "\t=1", " =1", "'=1", "\uff1d1"]
    plain = ["-5", "007", 'a "b", c;=1\r\nd', "é", "'tis", ""]
    lines = [json.dumps({"=note": text, "x": [-1, 0, 0, 0]}) for text in formulas + plain]
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    predict(model, tmp_path / "in.jsonl.gz", tmp_path / "out.csv", keep=("=note",))
    notes = [f"'{text}" for text in formulas] + plain
    assert read_cells(tmp_path / "out.csv") == [{"'=note": n, "y": "[-1.0,-0.5]"} for n in notes]
    assert (tmp_path / "out.csv").read_bytes().startswith(b'\xef\xbb\xbf"\'=note","y"\r\n')


def test_shards_join_though_the_first_has_only_errors_and_a_lone_score_is_a_number(tmp_path):
    model, output = save(linear(WEIGHTS[:, :1]), tmp_path / "one.onnx"), tmp_path / "out.csv"
    (tmp_path / "in.csv").write_text("id,a,b,c,d\n1,n/a,0,0,0\n2,-1,0,0,0\n")
    for index in range(2):
        options = {"keep": ("id",), "columns": tuple("abcd"), "record_errors": True}
        predict(model, tmp_path / "in.csv", output, shard=Shard(index, 2), **options)
    merge_shards([], output, overwrite=False)
    header, bad, good = output.read_text("utf-8-sig").splitlines()
    assert (header, good) == ('"id","y","error"', "2,-1.0,")
    assert bad.startswith("1,,\"column 'a' holds 'n/a'")


def test_the_command_keeps_no_path_column_for_a_table(model, dataset, tmp_path):
    done = ortserve("predict", model, "--input", dataset, "--output", tmp_path / "o.csv")
    assert done.returncode == 0, done.stderr
    assert [list(row) for row in read_rows(tmp_path / "o.csv")] == [["y"]] * 30


def test_version():
    assert ortserve("--version").stdout == f"ortserve {version('ortserve')}\n"
