"""Real text, on which a tokenizer's model is judged where the operator gives no samples.

Random tokens exaggerate the error of rounding many times over. The texts are model-written.
"""

from pathlib import Path
from typing import Any

TEXTS = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
WHOLE = " ".join(TEXTS)


def open_tokenizer(path: str, most_tokens: int) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(Path(path).read_text("utf-8-sig", "replace"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens)
    return tokenizer
