"""The entry of an ensemble or a Python model, whose tensors config.pbtxt alone describes."""

from pathlib import Path

from ortserve.app.errors import UserError
from ortserve.app.formats import triton_config
from ortserve.app.formats.entry import ModelEntry
from ortserve.app.formats.files import inside
from ortserve.app.formats.triton_config import Config
from ortserve.app.formats.triton_ports import declared_ports

PYTHON_FILE = "model.py"


def python_file(version: Path, config: Config) -> Path:
    filename = config["default_model_filename"] or PYTHON_FILE
    return inside(version, filename, f"{triton_config.FILENAME}: default_model_filename")


def configured_entry(name: str, version: Path, config: Config, where: str) -> ModelEntry:
    task = triton_config.backend(config)
    if task == "python":
        file = python_file(version, config)
        if not file.is_file() or file.parent != version or file.suffix != ".py":
            raise UserError(f"{version} has no Python file {file.relative_to(version)}")
    decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
    try:
        inputs, outputs = declared_ports(config, "input"), declared_ports(config, "output")
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    return ModelEntry(
        name=name,
        version=version.name,
        task=task,
        folder=str(version),
        load_spec=None,
        queue=triton_config.queue_policy(config),
        task_options={"decoupled": decoupled},
        inputs=inputs,
        outputs=outputs,
        triton=config,
    )
