import asyncio
import gc
import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from ortserve.app.errors import Expired, Invalid
from ortserve.app.inference.lifetime import Lifetime
from ortserve.app.inference.tally import Accounts


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("turns", [0, 2])
@pytest.mark.parametrize("ending", [None, Invalid, Expired, asyncio.CancelledError])
async def test_a_handler_ends_once_and_at_once_lets_go_of_its_arrays(no_collector, ending, turns):
    outcomes, ended, held = [], [], []
    loop = asyncio.get_running_loop()
    inference = SimpleNamespace(
        loop=loop, begin=lambda call: None, end=lambda call, outcome: outcomes.append(outcome)
    )
    inference.accounts = Accounts()

    async def handler():
        array = np.zeros(4)
        held.append(weakref.ref(array))
        await asyncio.sleep(0 if ending in (None, Invalid) else 60)
        if ending is Invalid:
            raise Invalid("no")

    call = Lifetime(inference, 0, 0.001 if ending is Expired else math.inf)
    assert call.run(handler(), lambda result, error: ended.append(error and type(error)))
    for _ in range(turns):
        await asyncio.sleep(0)
    if ending is asyncio.CancelledError:
        call.cancel()
    while not ended:
        await asyncio.sleep(0.001)
    await asyncio.sleep(0)
    assert ended == [ending]
    assert outcomes == ["ok" if ending is None else getattr(ending, "outcome", "cancelled")]
    assert held[0]() is None
