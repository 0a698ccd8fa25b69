"""What `auto_complete_config` is given. It may add to the configuration, and not contradict it."""

import json
from typing import Any

from ortserve.workers.python.errors import Partial


class ModelConfig(Partial):
    def __init__(self, model_config_json: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config_json)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (stated := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {stated}, above {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, bool]) -> None:
        stated = self._config.setdefault("model_transaction_policy", transaction_policy_dict)
        if stated != transaction_policy_dict:
            raise ValueError(f"config.pbtxt has the model_transaction_policy {stated}")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output)

    def _add(self, side: str, tensor: dict[str, Any]) -> None:
        for stated in self._config[side]:
            if stated["name"] == tensor["name"]:
                for key, value in tensor.items():
                    if stated.get(key) not in (value, "TYPE_INVALID", [], False):
                        raise ValueError(
                            f"config.pbtxt gives {side} {stated['name']!r} another {key}"
                        )
                stated.update(tensor)
                return
        self._config[side].append(tensor)
