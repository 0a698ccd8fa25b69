from unittest.mock import Mock

import numpy as np

from app.inference.sequences import MOST_UNREAD, Generation, Generations
from workers.ipc.messages import Generate, Progress, Rejection, Release


async def test_a_sequence_far_ahead_of_its_reader_gives_up_its_row_and_later_goes_on():
    table, tokens = Generations(0, Mock()), np.arange(1000)
    generation = Generation(table, Mock(tokens=tokens), Generate(0, 1, b"", 0, 0, 9, 9), Exception)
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
