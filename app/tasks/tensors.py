"""A graph that no other task recognises. Its routes reach the models of every task."""

from pathlib import Path

from ortserve.app.protocol.infer import infer
from ortserve.app.protocol.rows import predict
from ortserve.app.task_api.task import Endpoint, Task


class PlainTensors(Task):
    endpoints = (
        Endpoint("/v2/models/{name}/infer", infer),
        Endpoint("/v2/models/{name}/versions/{version}/infer", infer),
        Endpoint("/v1/models/{name}:predict", predict),
        Endpoint("/v1/models/{name}/versions/{version}:predict", predict),
    )

    @classmethod
    def settings_files(cls, folder: Path) -> list[Path]:
        return []
