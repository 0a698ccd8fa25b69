"""One model's queued requests.

A lane holds one key and one length class, in deadline order. Lanes that may share a batch form a
family. No lane or family is ever empty, and `Lanes.by_wait` has the longest-waiting lane first.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from math import inf
from operator import attrgetter

from app.scheduling.costs import length_class
from app.scheduling.work import Request

urgency = attrgetter("deadline", "order")

# A key, and whether the work is bulk. Bulk work stays apart because it would fill every batch to
# the limit, and a request with a tight deadline would be passed over for ever.
FamilyKey = tuple[int, bool]


class Lane:
    __slots__ = ("family", "key", "length_class", "longest", "requests", "rows", "turn")

    def __init__(self, key: FamilyKey, size: int, family: dict[int, "Lane"], turn: int) -> None:
        self.key = key
        self.length_class = size
        self.family = family
        # When it was last served or opened. Turns are comparable between models.
        self.turn = turn
        self.requests: list[Request] = []
        self.rows = 0
        # No request in the lane is longer, though the longest may have left.
        self.longest = 1


class Lanes:
    def __init__(self, padded: bool, turns: Iterator[int]) -> None:
        self._padded = padded
        self._turns = turns
        # Eight lanes to each doubling of length: with two, padding cost a CPU 4% more.
        self.halvings = 3
        self._families: dict[FamilyKey, dict[int, Lane]] = {}
        self.by_wait: OrderedDict[Lane, None] = OrderedDict()
        self.count = 0
        self.rows = 0
        # Seconds of work with a deadline, and without.
        self.backlog = 0.0
        self.bulk_backlog = 0.0

    def add(self, request: Request) -> None:
        deadline, length = request.deadline, request.length
        key = (request.key, deadline == inf)
        size = length_class(length, self.halvings) if self._padded else 0
        family = self._families.get(key)
        if family is None:
            family = self._families[key] = {}
        request.order = turn = next(self._turns)
        lane = family.get(size)
        if lane is None:
            lane = family[size] = Lane(key, size, family, turn)
            self.by_wait[lane] = None
            lane.requests.append(request)
        elif deadline >= lane.requests[-1].deadline:
            lane.requests.append(request)
        else:
            insort(lane.requests, request, key=urgency)
        request.place = lane
        lane.rows += request.weight
        if length > lane.longest:
            lane.longest = length
        self.count += 1
        self.rows += request.weight
        if deadline == inf:
            self.bulk_backlog += request.work
        else:
            self.backlog += request.work

    def remove(self, run: list[Request]) -> None:
        """Take out requests that stand next to each other in one lane."""
        lane: Lane = run[0].place
        requests = lane.requests
        start = 0 if requests[0] is run[0] else bisect_left(requests, urgency(run[0]), key=urgency)
        rows, work = 0, 0.0
        for request in run:
            request.place = None
            rows += request.weight
            work += request.work
        self.count -= len(run)
        del requests[start : start + len(run)]
        lane.rows -= rows
        self.rows -= rows
        if not self.count:
            # Rounding must not build up.
            self.backlog = self.bulk_backlog = 0.0
        elif lane.key[1]:
            self.bulk_backlog -= work
        else:
            self.backlog -= work
        if not requests:
            del self.by_wait[lane], lane.family[lane.length_class]
            if not lane.family:
                del self._families[lane.key]

    def serve(self, chosen: Lane, requests: list[Request], as_one: bool) -> None:
        """Take out a batch. Its lanes and the chosen one go to the back; `as_one`, all its kin."""
        runs: dict[Lane, list[Request]] = {chosen: []}
        if len(chosen.family) == 1:
            runs[chosen] = requests
        else:
            for request in requests:
                runs.setdefault(request.place, []).append(request)
            # Close lengths share their turn, or a model's many lanes would crowd out other work.
            served = {length_class(lane.length_class) for lane in runs}
            for lane in sorted(chosen.family.values(), key=attrgetter("turn")):
                if as_one or length_class(lane.length_class) in served:
                    self._send_back(lane)
        for lane, run in runs.items():
            if run:
                self.remove(run)
            if lane.requests:
                self._send_back(lane)

    def _send_back(self, lane: Lane) -> None:
        lane.turn = next(self._turns)
        self.by_wait.move_to_end(lane)

    def drain(self) -> list[Request]:
        requests = []
        for lane in list(self.by_wait):
            requests += lane.requests
            self.remove(lane.requests[:])
        return requests
