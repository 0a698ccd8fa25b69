import asyncio
from unittest.mock import Mock

import numpy as np

from ortserve.app.inference.sequences import MOST_UNREAD, Generation, Generations
from ortserve.workers.ipc.messages import Generate, Progress, Rejection, Release
from ortserve.workers.ipc.sequence import FAULT


async def test_a_sequence_far_ahead_of_its_reader_gives_up_its_row_and_later_goes_on():
    table, tokens = Generations(0, Mock()), np.arange(1000)
    generation = Generation(
        table,
        Mock(tokens=tokens, state=np.zeros(FAULT + 1)),
        Generate(0, 1, b"", 0, 0, 9, 9),
        Exception,
    )
    table.progress(Progress([(1, 1, False)], 0))
    read = await generation.more()
    table.progress(Progress([(1, MOST_UNREAD + 2, False)], 0))
    assert table.pipe.send.call_args.args == (Release([1]),)
    table.reject(Rejection([1], "cancelled"))
    read += await generation.more()
    table.pipe.send.side_effect = lambda sent: table.progress(Progress([(sent.id, 1000, True)], 0))
    read += await generation.more()
    assert table.pipe.send.call_args.args[0].count == MOST_UNREAD + 2
    assert (read, await generation.more()) == (tokens.tolist(), [])


async def test_a_reader_that_turns_to_waiting_for_the_whole_holds_nothing_back():
    table, tensors = Generations(0, Mock()), Mock(tokens=np.arange(1000), state=np.zeros(FAULT + 1))
    generation = Generation(table, tensors, Generate(0, 1, b"", 0, 0, 9, 9), Exception)
    table.progress(Progress([(1, 1, False)], 0))
    await generation.more()
    whole = asyncio.create_task(generation.whole())
    await asyncio.sleep(0)
    table.progress(Progress([(1, 900, False), (1, 1000, True)], 0))
    assert await whole is tensors and table.pipe.send.call_count == 1
