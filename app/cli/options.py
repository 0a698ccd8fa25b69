"""Options that several commands share."""

from enum import StrEnum
from typing import Annotated, Literal

from typer import Argument, Option


class Precision(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"

    def literal(self) -> Literal["fp32", "fp16"]:
        return "fp16" if self is Precision.fp16 else "fp32"


_MODEL = (
    "An .onnx file, a model folder, a Triton repository, hf://owner/name or s3://, gs://, az://"
)

OneModel = Annotated[str, Argument(metavar="MODEL", help=f"{_MODEL}.")]
Models = Annotated[list[str], Argument(metavar="MODEL...", help=f"{_MODEL}; name=MODEL renames.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, or a list such as cuda:0,2.")]
PrecisionOption = Annotated[Precision, Option(help="fp16 changes answers; its error is logged.")]
