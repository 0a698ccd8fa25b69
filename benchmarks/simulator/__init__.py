"""A discrete-event simulator that drives the real scheduler core, beside a fixed window.

The GPU's costs are assumed. The CPU's are MiniLM's on one thread, plus a 0.2 ms round trip. Batches
have 3% noise, arrivals are Poisson, and lengths are lognormal from 8 to 512 with a mean of 55.
HTTP, buckets and a second batch in flight are not simulated.

Capacity is the rate with every row at its cheapest and no padding, which no policy reaches. Goodput
is on-time work over capacity. The best window is the best of 950 combinations of batch size, delay
and queue timeout, searched on the same trace. For a model of your own:

    python -m benchmarks.simulator.measure model.onnx --name mine > mine.json
    python -m benchmarks.simulator --table mine.json --deadline-ms 200
"""
