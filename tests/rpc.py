"""Builds gRPC requests and reads their replies, with the generated classes alone."""

import grpc
import numpy as np
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub as stub

from ortserve.workers.ipc.tensors import DATATYPES, DTYPES
from tests.conformance.wire import pack_strings, unpack_strings

__all__ = ["pb", "stub"]

SERVICE = "/inference.GRPCInferenceService/"
# Channels to one address would otherwise share a connection.
OWN_CONNECTION = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
]
CONTENTS = {
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{n: f"{n.lower()}_contents" for n in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def channel(server):
    return grpc.insecure_channel(server.grpc_address, OWN_CONNECTION)


def request(model, typed=False, /, **inputs):
    message = pb.ModelInferRequest(model_name=model)
    for name, array in inputs.items():
        datatype = DATATYPES[array.dtype]
        tensor = message.inputs.add(name=name, datatype=datatype, shape=array.shape)
        values = array.ravel().tolist() if typed or datatype == "BYTES" else None
        if datatype == "BYTES":
            values = [value.encode() if isinstance(value, str) else value for value in values]
        if typed:
            getattr(tensor.contents, CONTENTS[datatype]).extend(values)
        else:
            raw = pack_strings(values) if datatype == "BYTES" else array.tobytes()
            message.raw_input_contents.append(raw)
    return message


def arrays(reply):
    found = {}
    for output, raw in zip(reply.outputs, reply.raw_output_contents, strict=True):
        if output.datatype == "BYTES":
            flat = np.array(unpack_strings(raw), object)
        else:
            flat = np.frombuffer(raw, DTYPES[output.datatype])
        found[output.name] = flat.reshape(list(output.shape))
    return found


def status_of(channel, method, message, **options):
    """The name of the call's code, and its text. An iterator is sent as the messages it gives."""
    if hasattr(message, "SerializeToString"):
        message = message.SerializeToString()
    messages = iter([message]) if isinstance(message, bytes) else message
    try:
        list(
            channel.stream_stream(method if "/" in method else SERVICE + method)(
                messages, **options
            )
        )
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""
