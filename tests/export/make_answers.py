"""Writes answers.json. transformers 5 has no pipeline for questions, so this needs release 4:

pip install torch transformers==4.57.6 && python -m tests.export.make_answers
"""

import json
import tempfile
from pathlib import Path

import transformers as hf

from tests.export.originals import QUESTIONS, save_text

with tempfile.TemporaryDirectory() as folder:
    ask = hf.pipeline("question-answering", save_text(folder, hf.BertForQuestionAnswering))
    answers = [ask(question=q, context=context, **more) for q, context, more in QUESTIONS]
Path(__file__).with_name("answers.json").write_text(json.dumps(answers, indent=1) + "\n")
