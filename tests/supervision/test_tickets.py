from msgspec import Raw

from ortserve.app.supervision.dispatch.tickets import Client, make_job, rejoined
from ortserve.workers.ipc.messages import JobSummary


def test_only_neighbouring_pieces_of_one_group_are_one_job_for_the_worker():
    client = Client(None)
    one, other = (JobSummary(id, 0, 8, 1, Raw(), [1.0] * 8) for id in (1, 9))
    pieces = [(one, 1, 3), (one, 3, 4), (one, 5, 9), (other, 9, 12), (other, 12, 17)]
    jobs = [make_job(client, 1, summary, range(start, stop)) for summary, start, stop in pieces]
    assert [ticket.ids for ticket in rejoined(jobs)] == [range(1, 4), range(5, 9), range(9, 17)]
    assert jobs[0].payload.ids == range(1, 3)
