"""Writes answers.json. transformers 5 has no pipeline for questions, so this needs release 4:

pip install torch transformers==4.57.6 && python -m tests.export.make_answers
"""

import json
import tempfile
from pathlib import Path

import transformers as hf

from tests.export.originals import QUESTIONS, save_text


class BestWindow(hf.QuestionAnsweringPipeline):
    """The pipeline adds up an answer's scores from all windows. This keeps the best."""

    def postprocess(self, windows, **asked):
        found = []
        for window in windows:
            answers = super().postprocess([window], **asked)
            found += answers if isinstance(answers, list) else [answers]
        best = {}
        for answer in sorted(found, key=lambda each: -each["score"]):
            best.setdefault(answer["answer"].lower(), answer)
        answers = list(best.values())[: asked.get("top_k", 1)]
        return answers[0] if len(answers) == 1 else answers


with tempfile.TemporaryDirectory() as folder:
    save_text(folder, hf.BertForQuestionAnswering)
    ask = hf.pipeline("question-answering", folder, pipeline_class=BestWindow)
    answers = [ask(question=q, context=context, **more) for q, context, more in QUESTIONS]
Path(__file__).with_name("answers.json").write_text(json.dumps(answers, indent=1) + "\n")
