"""What a language model's saved settings come to."""

import pytest

from ortserve.app.tasks.generation.settings import read_language_model
from tests.generation import unpack
from tests.generation.scripted import change


@pytest.mark.parametrize("forced", [None, 7])
def test_a_forced_first_token_is_one_of_the_new_ones(tmp_path, forced):
    folder, saved = unpack("t5", tmp_path), {"max_new_tokens": 9, "min_new_tokens": 4}
    change(folder / "generation_config.json", forced_bos_token_id=forced, **saved)
    model, decoding, _ = read_language_model(folder, None, required=True)
    before = len(model.opening)
    assert before + decoding.most_tokens(before) == 1 + 9
    assert before + decoding.sampling(model.vocabulary, before).min_tokens == 1 + 4
