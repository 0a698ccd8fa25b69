"""What must hold of both decoders for any bytes. Run as a module, it fuzzes them with atheris."""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock


def make_models():
    from ortserve.workers.ipc.tensors import DTYPES
    from tests.protocol.echo import Echo, port

    scores = port(shape=(-1, 2), classes=("a%", 7))
    return [
        *(Echo(port(datatype=datatype)) for datatype in DTYPES),
        Echo(port(shape=None), batched=False),
        Echo(port(shape=None)),
        Echo(port(shape=(), datatype="INT64"), batched=False),
        Echo(port(shape=(1, 2)), batched=False),
        Echo(port(shape=(-1, 1), graph_shape=(-1,), labels=("only",)), max_rows=2),
        Echo(port(shape=(-1, 2)), outputs=[scores]),
        Echo(port(), port("s", "BYTES", ()), port("o", "BOOL", optional=True), shared=("s",)),
        Echo(port(), port("s", "BYTES", (-1,)), max_rows=2),
    ]


def exercise(model, body, header_length=None):
    """Each decoder either refuses the body briefly, or answers it with JSON."""
    from ortserve.app.errors import RequestError
    from ortserve.app.protocol.infer import infer
    from ortserve.app.protocol.rows import predict

    for handler in (infer, predict):
        try:
            reply = model.reply(handler, body, header_length)
        except RequestError as error:
            assert 400 <= error.status < 500
            assert 0 < len(str(error).encode()) < 4000
        else:
            whole = b"".join(reply.chunks)
            end = int(reply.headers.split(b":")[1]) if reply.headers else len(whole)
            json.loads(whole[:end])


@contextlib.contextmanager
def tiny_slices():
    """Sends short bodies down the paths that are meant for megabytes."""
    with (
        mock.patch("ortserve.app.protocol.documents._BLOCK", 20),
        mock.patch("ortserve.app.protocol.reading.SLICE_BYTES", 12),
        mock.patch("ortserve.app.protocol.scanning.SLICE_BYTES", 3),
        mock.patch("ortserve.app.protocol.instances.SLICE_BYTES", 3),
        mock.patch("ortserve.app.protocol.nesting.SHORT_BYTES", 0),
        mock.patch("ortserve.app.protocol.infer.SHORT_BYTES", 0),
        mock.patch("ortserve.app.protocol.rows.SHORT_BYTES", 0),
        mock.patch("ortserve.app.protocol.writing.SLICE_VALUES", 3),
        mock.patch("ortserve.app.protocol.infer.SLICE_VALUES", 3),
    ):
        yield


def _write_seeds(folder, models):
    values = {"BOOL": [True, False], "BYTES": ["a,]", "é"]}
    for index, model in enumerate(models):
        ports = model.signature.inputs.values()
        data = {p.name: values.get(p.datatype, [1, 2]) for p in ports}
        inputs = [
            {"name": p.name, "datatype": p.datatype, "shape": [1, 2], "data": data[p.name]}
            for p in ports
        ]
        asked = [{"name": "x", "parameters": {"classification": 1, "binary_data": True}}]
        sized = {**inputs[0], "data": None, "parameters": {"binary_data_size": 8}}
        bodies = [
            {"inputs": inputs, "id": "a", "parameters": {"timeout": 5}},
            {"inputs": inputs, "outputs": asked},
            {"instances": [data["x"], data["x"][:1], [float("nan"), float("-inf")]]},
            {"instances": [data, data]},
        ]
        seeds = [bytes([index, 0]) + json.dumps(body).encode() for body in bodies]
        head = json.dumps({"inputs": [sized]}).encode()
        seeds.append(bytes([index, len(head) + 1]) + head + b"\4\0\0\0abcd")
        for number, seed in enumerate(seeds):
            (folder / f"seed-{index}-{number}").write_bytes(seed)


def main():
    import atheris

    with atheris.instrument_imports(include=["ortserve"]):
        models = make_models()
    _write_seeds(Path(sys.argv[-1]), models)

    def one_input(data):
        """The first byte picks the model and the slicing, and the second is the header length."""
        if len(data) < 2:
            return
        with tiny_slices() if data[0] & 0x80 else contextlib.nullcontext():
            model = models[(data[0] & 0x7F) % len(models)]
            exercise(model, data[2:], data[1] - 1 if data[1] else None)

    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
