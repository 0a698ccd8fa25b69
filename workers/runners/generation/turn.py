"""One turn that the scheduler has granted: release, open, step."""

from collections.abc import Sequence
from time import monotonic
from typing import Protocol, runtime_checkable

import msgspec

from ortserve.workers.ipc.arena import Arena, read_tensor
from ortserve.workers.ipc.messages import DecodeTurn, SequenceDescriptor, Stepped
from ortserve.workers.ipc.sequence import COUNT, SequenceTensors
from ortserve.workers.runners.generation.generator import Generator

_decode = msgspec.msgpack.Decoder(SequenceDescriptor).decode


@runtime_checkable
class Generating(Protocol):
    """A runner that also takes turns."""

    generator: Generator


def take_turn(generator: Generator, step: DecodeTurn, arenas: Sequence[Arena]) -> Stepped:
    """The turn names all that the KV cache is to hold. After a failure it holds nothing."""
    started, described = monotonic(), dict(step.sequences)
    try:
        generator.release_all_but(described)
        joining = []
        for key in [key for key in described if key not in generator.sequences]:
            descriptor = _decode(described[key])
            memory = arenas[descriptor.arena].memory
            tensors = {
                each.name: read_tensor(memory, each.datatype, each.shape, each.offset, each.size)
                for each in descriptor.tensors
            }
            joining.append((key, SequenceTensors(**tensors), descriptor.sampling))
        generator.open_all(joining)
        opening = monotonic() - started
        opening += generator.advance(step.seconds)
    except BaseException:
        generator.discard_all()
        raise
    sequences = map(generator.sequences.__getitem__, described)
    counts = [(int(each.tensors.state[COUNT]), each.finished) for each in sequences]
    return Stepped(step.batch_id, counts, monotonic() - started, opening)
