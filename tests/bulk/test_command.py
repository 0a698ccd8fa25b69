"""The real command, with real workers."""

import contextlib
import json
import os
import pty
import random
import signal
import subprocess

import numpy as np
import pytest

from tests.bulk.files import WEIGHTS, features, plain, read_array, read_rows, write_features
from tests.graphs import build, constant, node, save, tensor
from tests.serving import MINILM, ORTSERVE, ortserve, wait_until

SLOW = """
import asyncio
import numpy as np

turn = asyncio.Lock()

async def predict(models, n: int, gain: float = 1.0):
    if n < 0:
        raise ValueError("n is negative")
    async with turn:
        await asyncio.sleep(0.004)
    y = (await models["linear"](x=np.full((1, 4), n, np.float32)))["y"]
    return {"first": float(y[0, 0]) * gain}
"""


def command(model, source, output, *more, workers=1):
    files = ["--input", source, "--output", output]
    return ["predict", model, *files, "--device", "cpu", "--workers", workers, *more]


def succeed(*arguments, **options):
    result = ortserve(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stderr


def finished_rows(output):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((output.parent / f"{output.name}.partial/state.json").read_text())["rows"]
    return 0


@pytest.fixture
def slow(model, tmp_path):
    folder = tmp_path / "slow"
    folder.mkdir()
    (folder / "linear.onnx").write_bytes(model.read_bytes())
    (folder / "pipeline.py").write_text(SLOW)
    return folder


@pytest.mark.parametrize(("rows", "workers"), [(3001, 3), (1, 3), (0, 1)])
def test_no_row_is_missing_repeated_or_out_of_order(model, tmp_path, rows, workers):
    x, output = features(rows), tmp_path / "out.npy"
    source = write_features(tmp_path / "in.csv", x)
    said = succeed(*command(model, source, output, workers=workers))
    np.testing.assert_allclose(np.load(output), plain(model, x=x)[0], atol=1e-3, strict=True)
    assert f"{rows:,} rows in" in said


def test_shards_run_again_and_merge(model, tmp_path):
    x, output = features(101), tmp_path / "out.parquet"
    source = write_features(tmp_path / "in.npy", x)
    succeed(*command(model, source, output, "--shard", "1/2"))
    refusal = ortserve("merge", "--output", output)
    assert refusal.returncode != 0
    assert "0/2" in refusal.stderr
    assert "Traceback" not in refusal.stderr
    succeed(*command(model, source, output, "--shard", "0/2"))
    assert "already finished" in succeed(*command(model, source, output, "--shard", "1/2"))
    succeed("merge", "--output", output)
    np.testing.assert_allclose(read_array(output), x @ WEIGHTS, atol=1e-3)


def test_killed_at_random_moments_it_gives_the_same_output(slow, tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("n;gain\n" + "".join(f"{n};{'0,5' * (n % 2)}\n" for n in range(900)))
    arguments = [ORTSERVE, *map(str, command(slow, source, output, "--keep", "n"))]
    chance = random.Random(1)
    for end in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        target = finished_rows(output) + chance.randrange(1, 60)
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda n=target: finished_rows(output) >= n or process.poll() is not None)
            process.send_signal(end)
        assert process.returncode != 0
        assert finished_rows(output) >= target
        assert not output.exists()
    assert f"{finished_rows(output)} were done before" in succeed(*arguments[1:])
    expected = [{"n": str(n), "first": 1111 * n * (0.5 if n % 2 else 1)} for n in range(900)]
    assert read_rows(output) == expected


def test_padded_rows_and_rejected_rows_keep_their_places(tmp_path):
    graph = build(
        [
            node("Gather", ["table", "input_ids"], ["looked"]),
            node("Cast", ["attention_mask"], ["mask"], to=1),
            node("Mul", ["looked", "mask"], ["y"]),
        ],
        [tensor(name, "INT64", ["batch", "length"]) for name in ("input_ids", "attention_mask")],
        [tensor("y", "FP32", ["batch", "length"])],
        [constant("table", np.arange(100) * 2)],
    )
    rows = [[n % 100] * (1 + n * 7 % 11) for n in range(400)]
    rows[250] = [100]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (json.dumps({"input_ids": r, "attention_mask": [1] * len(r)}) for r in rows)
    source.write_text("\n".join(lines))
    model = save(graph, tmp_path / "m.onnx")
    succeed(*command(model, source, output, "--on-error", "record", workers=2))
    written = read_rows(output)
    assert "input_ids" in written.pop(250)["error"]
    assert written == [{"y": [2 * n for n in row]} for row in rows if row != [100]]


def test_a_terminal_gets_a_bar(model, tmp_path):
    arguments = command(model, write_features(tmp_path / "in.npy", features(9)), tmp_path / "o.npy")
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([ORTSERVE, *map(str, arguments)], stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(screen, 4096):
                shown += data
    os.close(screen)
    assert "━" in shown.decode()
    assert b"9/9 rows" in shown


def test_text_of_mixed_lengths_is_embedded_in_order(tmp_path):
    texts = ["a cat", "The river rose, and " * 30, "Größe", "stock prices fell sharply"]
    source, output = tmp_path / "in.csv", tmp_path / "out.npy"
    source.write_text("id,Review\n" + "".join(f'{n},"{texts[n % 4]}"\n' for n in range(24)))
    assert "'text' <- column 'Review'" in succeed(*command(MINILM, source, output))
    vectors = np.load(output)
    assert vectors.shape == (24, 384)
    same_text = np.equal.outer(np.arange(24) % 4, np.arange(24) % 4)
    np.testing.assert_array_equal(vectors @ vectors.T > 0.9999, same_text)
