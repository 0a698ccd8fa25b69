"""Real text, on which a tokenizer's model is judged where the operator gives no samples.

Random tokens exaggerate the error of rounding many times over. The texts are model-written.
"""

from pathlib import Path

TEXTS = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
WHOLE = " ".join(TEXTS)
