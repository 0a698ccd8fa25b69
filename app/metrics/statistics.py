"""The counts in the form of Triton's statistics extension."""

from typing import Any

from ortserve.app.metrics.ledger import ModelLedger, Moment


def describe(moment: Moment, name: str, version: str) -> dict[str, Any]:
    """An empty name or version stands for all."""
    entries = [model.entry for model in moment.models if not model.entry.owner]
    return {
        "model_stats": [
            {
                "name": e.name,
                "version": e.version,
                **_counts(moment.ledger.model(e.name, e.version), e.load_spec is not None),
            }
            for e in entries
            if name in ("", e.name) and version in ("", e.version)
        ]
    }


def _duration(count: int, seconds: float = 0.0) -> dict[str, int]:
    return {"count": count, "ns": round(seconds * 1e9)}


def _counts(model: ModelLedger, on_workers: bool) -> dict[str, Any]:
    answered = model.outcomes["ok"]
    # As on Triton, a request that fails validation is counted nowhere.
    failed = model.outcomes.total() - answered - model.outcomes["invalid"]
    stages = {
        "success": "request",
        "queue": "queue",
        "compute_input": "decode",
        "compute_infer": "run",
        "compute_output": "encode",
    }
    return {
        "last_inference": round(model.last_request * 1e3),
        "inference_count": model.rows,
        "execution_count": model.batch_rows.count() if on_workers else answered,
        "inference_stats": {
            **{name: _duration(answered, model.seconds[s].sum) for name, s in stages.items()},
            "fail": _duration(failed, model.failed_seconds),
            "cache_hit": _duration(0),
            "cache_miss": _duration(0),
        },
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": _duration(count),
                "compute_infer": _duration(count, seconds),
                "compute_output": _duration(count),
            }
            for size, (count, seconds) in sorted(model.batches.items())
        ],
        "response_stats": {},
        "memory_usage": [],
    }
