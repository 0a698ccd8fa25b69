import json

import pytest

from ortserve.app.formats.saved import Unfit
from ortserve.app.tasks.transcription.settings import read_settings
from tests.serving import serving
from tests.speech import REFERENCES, recording, whisper_folder

GERMAN, TRANSLATE, TRANSCRIBE = 50261, 50358, 50359


def saved_with(folder, changes, name="generation_config.json"):
    for path in whisper_folder().iterdir():
        if path.name == name:
            (folder / name).write_text(json.dumps(json.loads(path.read_text()) | changes))
        else:
            (folder / path.name).symlink_to(path)
    return folder


@pytest.mark.parametrize(
    ("changes", "language", "translate"),
    [
        ({}, "", False),
        ({"language": "German", "task": "transcribe"}, "de", False),
        ({"language": "<|de|>", "forced_decoder_ids": [[2, TRANSLATE]]}, "de", False),
        ({"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, 50363]]}, "de", True),
        ({"task": "translate", "condition_on_prev_tokens": False}, "", True),
    ],
)
def test_the_saved_language_and_task_are_read(tmp_path, changes, language, translate):
    _, defaults = read_settings(saved_with(tmp_path, changes))
    assert (defaults.language, defaults.translate) == (language, translate)


@pytest.mark.parametrize(
    ("changes", "temperatures"),
    [
        ({"temperature": 1.0}, [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ({"temperature": 0.7, "do_sample": True}, [0.7, 0.9]),
        ({"temperature": [0.0, 0.5]}, [0, 0.5]),
    ],
)
def test_the_saved_temperatures_are_read(tmp_path, changes, temperatures):
    assert read_settings(saved_with(tmp_path, changes))[1].temperatures == temperatures


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("generation_config.json", "condition_on_prev_tokens", True),
        ("generation_config.json", "typical_p", 0.5),
        ("generation_config.json", "language", "klingon"),
        ("generation_config.json", "forced_decoder_ids", [[1, GERMAN], [2, TRANSCRIBE], [3, 440]]),
        ("generation_config.json", "lang_to_id", None),
        ("generation_config.json", "logprob_threshold", "low"),
        ("preprocessor_config.json", "dither", 0.1),
        ("preprocessor_config.json", "do_normalize", True),
        ("preprocessor_config.json", "sampling_rate", 8000),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(Unfit, match=f"{name}.*{key}"):
        read_settings(saved_with(tmp_path, {key: value}, name))


def test_saved_settings_are_the_defaults_of_requests(tmp_path):
    # The second phrase is " young man".
    changes = {"language": "german", "bad_words_ids": [[2037, 587]], "max_new_tokens": 20}
    with serving(saved_with(tmp_path, changes), "--workers", 1, "--deadline-ms", 170_000) as server:

        def text(name, **fields):
            form = {"files": {"file": recording(name)}, "data": fields}
            return server.http.post("/v1/audio/transcriptions", **form).json()["text"]

        assert text("austen-880") == REFERENCES["german"]["austen-880"]
        start, _, _ = REFERENCES["plain"]["austen-880"].partition("young man")
        assert (english := text("austen-880", language="en")).startswith(start + "young")
        assert "young man" not in english
        whole = REFERENCES["plain"]["austen-870"]
        assert whole.startswith(cut := text("austen-870", language="en")) and cut != whole
