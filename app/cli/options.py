"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from ortserve.workers.ipc.load_spec import Precision

_MODEL = (
    "An .onnx file, a model folder, a Triton repository, hf://owner/name or s3://, gs://, az://"
)

OneModel = Annotated[str, Argument(metavar="MODEL", help=f"{_MODEL}.")]
Models = Annotated[list[str], Argument(metavar="MODEL...", help=f"{_MODEL}; name=MODEL renames.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, or a list such as cuda:0,2.")]
PRECISION_HELP = "int8 on a CPU, or fp16 on a GPU. The log says how far the answers move."
PrecisionOption = Annotated[Precision, Option(help=PRECISION_HELP)]
