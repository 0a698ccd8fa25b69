"""One model's queued requests.

A lane holds one key and one length class, in deadline order. Lanes that may share a batch form a
family. No lane or family is ever empty, and `Lanes.by_wait` has the longest-waiting lane first.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from math import inf
from operator import attrgetter

from ortserve.app.scheduling.costs import length_class
from ortserve.app.scheduling.work import Job

urgency = attrgetter("deadline", "order")

# A key, whether the work is bulk, and its priority. Bulk work stays apart because it would fill
# every batch to the limit, and a request with a tight deadline would be passed over for ever.
FamilyKey = tuple[int, bool, int]


class Level:
    """What is queued at one priority."""

    __slots__ = ("backlog", "count")

    def __init__(self) -> None:
        self.count = 0
        self.backlog = 0.0


class Lane:
    __slots__ = ("family", "jobs", "key", "length_class", "longest", "order", "rows")

    def __init__(self, key: FamilyKey, size: int, family: dict[int, "Lane"], order: int) -> None:
        self.key = key
        self.length_class = size
        self.family = family
        # When it was last served or opened. One count serves all models.
        self.order = order
        self.jobs: list[Job] = []
        self.rows = 0
        # No request in the lane is longer, though the longest may have left.
        self.longest = 1


class Lanes:
    def __init__(self, padded: bool, orders: Iterator[int]) -> None:
        self._padded = padded
        self._orders = orders
        # Eight lanes to each doubling of length: with two, padding cost a CPU 4% more.
        self.halvings = 3
        self._families: dict[FamilyKey, dict[int, Lane]] = {}
        self.by_wait: OrderedDict[Lane, None] = OrderedDict()
        self.count = 0
        self.rows = 0
        # Seconds of work with a deadline, and without.
        self.backlog = 0.0
        self.bulk_backlog = 0.0
        # By priority, but for the default, which is the rest.
        self.levels: dict[int, Level] = {}

    def priorities(self) -> list[int]:
        """Those that are queued, the most urgent first."""
        has_default = self.count > sum(level.count for level in self.levels.values())
        return sorted([*self.levels, *[0] * has_default])

    def in_order(self) -> Iterable[Lane]:
        """The most urgent first, and then the longest-waiting."""
        return sorted(self.by_wait, key=lambda lane: lane.key[2]) if self.levels else self.by_wait

    def ahead_of(self, priority: int) -> tuple[int, float]:
        """The jobs that are at least this urgent, and their backlog."""
        if priority < 0:
            levels = [level for each, level in self.levels.items() if each <= priority]
            return sum(v.count for v in levels), sum(v.backlog for v in levels)
        count, backlog = self.count, self.backlog
        for each, level in self.levels.items():
            if each > priority:
                count, backlog = count - level.count, backlog - level.backlog
        return count, backlog

    def family(self, key: FamilyKey) -> list[Lane]:
        return list(self._families.get(key, {}).values())

    def add(self, job: Job) -> None:
        deadline, length = job.deadline, job.length
        key = (job.key, deadline == inf, job.priority)
        size = length_class(length, self.halvings) if self._padded else 0
        family = self._families.get(key)
        if family is None:
            family = self._families[key] = {}
        job.order = order = next(self._orders)
        lane = family.get(size)
        if lane is None:
            lane = family[size] = Lane(key, size, family, order)
            self.by_wait[lane] = None
            lane.jobs.append(job)
        elif deadline >= lane.jobs[-1].deadline:
            lane.jobs.append(job)
        else:
            insort(lane.jobs, job, key=urgency)
        job.place = lane
        lane.rows += job.weight
        if length > lane.longest:
            lane.longest = length
        self.count += 1
        self.rows += job.weight
        if deadline == inf:
            self.bulk_backlog += job.work
        else:
            self.backlog += job.work
        if job.priority:
            level = self.levels.get(job.priority) or self.levels.setdefault(job.priority, Level())
            level.count += 1
            level.backlog += 0.0 if deadline == inf else job.work

    def remove(self, run: list[Job]) -> None:
        """Take out requests that stand next to each other in one lane."""
        lane: Lane = run[0].place
        jobs = lane.jobs
        start = 0 if jobs[0] is run[0] else bisect_left(jobs, urgency(run[0]), key=urgency)
        rows, work = 0, 0.0
        for job in run:
            job.place = None
            rows += job.weight
            work += job.work
        self.count -= len(run)
        del jobs[start : start + len(run)]
        lane.rows -= rows
        self.rows -= rows
        if not self.count:
            # Rounding must not build up.
            self.backlog = self.bulk_backlog = 0.0
        elif lane.key[1]:
            self.bulk_backlog -= work
        else:
            self.backlog -= work
        if priority := lane.key[2]:
            level = self.levels[priority]
            level.count -= len(run)
            level.backlog -= 0.0 if lane.key[1] else work
            if not level.count:
                del self.levels[priority]
        if not jobs:
            del self.by_wait[lane], lane.family[lane.length_class]
            if not lane.family:
                del self._families[lane.key]

    def serve(self, chosen: Lane, jobs: list[Job], as_one: bool) -> None:
        """Take out a batch. Its lanes and the chosen one go to the back; `as_one`, all its kin."""
        runs: dict[Lane, list[Job]] = {chosen: []}
        if len(chosen.family) == 1 and not self.levels:
            runs[chosen] = jobs
        else:
            for job in jobs:
                runs.setdefault(job.place, []).append(job)
            # Close lengths share a place in line, or their many lanes would crowd out other work.
            served = {length_class(lane.length_class) for lane in runs}
            for lane in sorted(chosen.family.values(), key=attrgetter("order")):
                if as_one or length_class(lane.length_class) in served:
                    self._send_back(lane)
        for lane, run in runs.items():
            if run:
                self.remove(run)
            if lane.jobs:
                self._send_back(lane)

    def _send_back(self, lane: Lane) -> None:
        lane.order = next(self._orders)
        self.by_wait.move_to_end(lane)

    def drain(self) -> list[Job]:
        jobs = []
        for lane in list(self.by_wait):
            jobs += lane.jobs
            self.remove(lane.jobs[:])
        return jobs
