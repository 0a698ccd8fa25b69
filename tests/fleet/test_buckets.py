"""s3://, against a real S3 server on loopback."""

import json
import shutil

import pytest
from pyarrow import fs

from ortserve.app.catalogue import Catalogue
from ortserve.app.catalogue.buckets import Mirror, _azure_options
from ortserve.app.errors import UserError
from tests.deploy.programs import need, running
from tests.graphs import scale
from tests.models.layouts import entries, save_with_external_weights
from tests.models.test_reloading import factor, is_served, load, under_load
from tests.serving import free_port, serving, wait_until
from tests.triton.cases import HERE

KEY, SECRET = "tests", "not-a-secret"
PIPELINE = b"async def predict(models, x: int) -> int:\n    return x + 1\n"
ENSEMBLE = b"""platform: "ensemble"
input { name: "X" data_type: TYPE_FP64 dims: -1 } output { name: "Y" data_type: TYPE_FP64 dims: -1 }
ensemble_scheduling { step { model_name: "halve" model_version: -1
  input_map { key: "X" value: "X" } output_map { key: "Y" value: "Y" } } }"""


class Bucket:
    def __init__(self, endpoint):
        self.store = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=endpoint,
            allow_bucket_creation=True,
            request_timeout=60,
            retry_strategy=fs.AwsStandardS3RetryStrategy(1),
        )

    def put(self, key, content):
        with self.store.open_output_stream(f"models/{key}") as stream:
            stream.write(content if isinstance(content, bytes) else content.SerializeToString())

    def works(self):
        try:
            self.store.create_dir("models")
            self.put("probe", b"1")
        except OSError:
            return False
        return True


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    need("weed")
    folder, endpoint = tmp_path_factory.mktemp("s3"), free_port()
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {
        "name": KEY,
        "credentials": credentials,
        "actions": ["Admin", "Read", "List", "Write"],
    }
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"-{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    command = [
        *("weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-master.raftHashicorp"),
        *(f"-s3.config={folder}/keys.json", f"-s3.port={endpoint}", "-s3.port.iceberg=0"),
        *(f"{flag}={free_port()}" for flag in (*ports, "-s3.port.grpc")),
    ]
    with pytest.MonkeyPatch.context() as patch, running(*command, log=folder / "log") as process:
        # With all of these given, the client asks nothing of any other address.
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{endpoint}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, value)
        patch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        made = Bucket(f"http://127.0.0.1:{endpoint}")
        wait_until(made.works, 120)
        made.process = process
        yield made
        process.kill()
    shutil.rmtree(folder, ignore_errors=True)


def test_a_file_brings_its_weights_and_nothing_else(bucket, tmp_path):
    save_with_external_weights(tmp_path / "net.onnx", location="net.onnx.data")
    for path in tmp_path.iterdir():
        bucket.put(f"files/{path.name}", path.read_bytes())
    bucket.put("files/other.onnx", scale(2))
    mirror = Catalogue(["s3://models/files/net.onnx"]).mirrors[0]
    assert {path.name: path.read_bytes() for path in mirror.folder.iterdir()} == {
        path.name: path.read_bytes() for path in tmp_path.iterdir()
    }
    assert [each.name for each in entries("mine=s3://models/files/other.onnx")] == ["mine"]


def test_a_model_enters_the_copy_whole_or_not_at_all(bucket, monkeypatch):
    def upload(content):
        for name in ("model.onnx", "weights.bin"):
            bucket.put(f"whole/{name}", content)

    def copy():
        return {path.read_bytes() for path in mirror.folder.iterdir()}

    def download(self, name, *rest):
        real(self, name, *rest)
        assert copy() == {b"one"}
        if mishaps and (mishap := mishaps.pop()):
            mishap()

    def cut():
        raise OSError("the connection was reset")

    upload(b"one")
    mirror, real = Mirror("s3://models/whole"), Mirror._download
    mirror.fetch()
    monkeypatch.setattr(Mirror, "_download", download)
    upload(b"two")
    mishaps = [cut]
    with pytest.raises(UserError, match="s3://models/whole cannot be downloaded: the connection"):
        mirror.fetch()
    assert copy() == {b"one"}
    # Of the same size, and between the two files' downloads.
    mishaps = [lambda: upload(b"new")]
    mirror.fetch()
    assert copy() == {b"new"}

    # A later start downloads nothing, while a second server gets a copy of its own.
    folder, mishaps = mirror.folder, [cut]
    assert Mirror("s3://models/whole").folder != folder
    mirror.release()
    mirror = Mirror("s3://models/whole")
    mirror.fetch()
    assert (mirror.folder, mishaps) == (folder, [cut])


def test_code_from_a_bucket_runs_only_if_that_is_allowed(bucket):
    bucket.put("code/pipeline.py", PIPELINE)
    with pytest.raises(UserError, match="only with --allow-bucket-code"):
        entries("s3://models/code")
    (found,) = Catalogue(["s3://models/code"], allow_bucket_code=True).read("code")
    assert found.task == "pipeline"


def test_nor_does_a_model_py_run_to_complete_its_config_or_as_a_step(bucket, tmp_path):
    folder, mark = HERE / "repositories" / "completed" / "halve", tmp_path / "imported"
    code = (folder / "1" / "model.py").read_text() + f"\nopen({str(mark)!r}, 'w')\n"
    bucket.put("triton/halve/1/model.py", code.encode())
    bucket.put("triton/steps/config.pbtxt", ENSEMBLE)
    for name in ("halve", "steps"):
        with pytest.raises(UserError, match=r"halve is Python code .* --allow-bucket-code"):
            Catalogue(["s3://models/triton"]).read(name)
    assert not mark.exists()
    (found,) = Catalogue(["s3://models/triton"], allow_bucket_code=True).read("steps")
    assert (found.task, mark.exists()) == ("ensemble", True)


@pytest.mark.parametrize(
    ("address", "secret", "words"),
    [
        ("s3://models/misspelt", SECRET, "s3://models/misspelt cannot be downloaded: .*not exist"),
        ("s3://no-such-bucket", SECRET, "s3://no-such-bucket cannot be downloaded"),
        ("s3://models/code", "wrong", "cannot be downloaded: .*SIGNATURE_DOES_NOT_MATCH"),
        ("s3://models/../up", SECRET, "is not of the form s3://bucket"),
    ],
)
def test_a_mistake_is_named(bucket, monkeypatch, address, secret, words):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(UserError, match=words):
        entries(address)


@pytest.mark.parametrize(
    ("text", "authority", "secret"),
    [
        (
            "AccountName=team;AccountKey=a2V5==;EndpointSuffix=core.example",
            ".blob.core.example",
            "a2V5==",
        ),
        (
            '"BlobEndpoint=https://team.blob.example/; SharedAccessSignature=sv=1&sig=x"',
            ".blob.example",
            "?sv=1&sig=x",
        ),
        ("accountkey=a2V5;BlobEndpoint=http://127.0.0.1:1/team;\n", "127.0.0.1:1", "a2V5"),
    ],
)
def test_azures_connection_strings_are_read(monkeypatch, text, authority, secret):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    options = _azure_options()
    assert (options["account_name"], options["blob_storage_authority"]) == ("team", authority)
    assert options.get("account_key", options.get("sas_token")) == secret


def test_a_served_repository_follows_its_bucket_and_outlasts_it(bucket):
    bucket.put("live/net/1/model.onnx", scale(1))
    bucket.put("live/leaving/model.onnx", scale(9))
    with serving("s3://models/live", "--watch", "--allow-model-control") as server:
        with under_load(server, "net") as seen:
            bucket.put("live/net/2/model.onnx", scale(2))
            bucket.put("live/code/pipeline.py", PIPELINE)
            bucket.store.delete_file("models/live/leaving/model.onnx")
            wait_until(lambda: factor(server, "net") == 2 and not is_served(server, "leaving"))
        assert all(set(answers) == {(1, 1), (2, 2)} for answers in seen)
        wait_until(lambda: "only with --allow-bucket-code" in server.log())
        assert not is_served(server, "code")

        bucket.put("live/asked/model.onnx", scale(5))
        load(server, "asked")
        assert factor(server, "asked") == 5

        bucket.process.kill()
        wait_until(lambda: "s3://models/live cannot be downloaded" in server.log())
        assert (factor(server, "net"), server.is_ready()) == (2, True)
