from benchmarks import chaos


def test_twenty_seconds_of_chaos():
    report = chaos.run(seconds=20, seed=1, minilm=False)
    assert report.faults == []
    for event in (
        "right answers",
        "right answers by gRPC",
        "right answers in a stream",
        "right texts in a stream",
        "right decoupled streams",
        "bad requests refused",
        "hang-ups",
        "kill",
        "suspend",
        "reloads",
        "evictions",
    ):
        assert report.counts[event] > 0
