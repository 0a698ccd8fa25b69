import json
import random

import pytest
import tokenizers

from ortserve.app.text.tokenizer import Tokenizer, cut
from tests.tasks.hub_models import TOKENIZER, WORDS

SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
ROBERTA = {"type": "RobertaProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]}
ROBERTA |= {"trim_offsets": True, "add_prefix_space": False}


@pytest.mark.parametrize("processor", [TOKENIZER["post_processor"], ROBERTA, None])
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(processor):
    saved, draw = json.dumps(TOKENIZER | {"post_processor": processor}), random.Random(0)
    ours, theirs = Tokenizer(saved), tokenizers.Tokenizer.from_str(saved)
    for _ in range(2000):
        one, two = (" ".join(draw.choices(WORDS[4:7], k=draw.randrange(12))) for _ in range(2))
        text, length, left = (
            draw.choice([one, (one, two)]),
            draw.randint(6, 16),
            draw.random() < 0.5,
        )
        theirs.enable_truncation(length, direction="left" if left else "right")
        (expected,) = theirs.encode_batch([text])
        got = cut(ours.encode([text])[0], length, left=left)
        assert got == (expected.ids, expected.type_ids), (text, length, left)


@pytest.mark.parametrize(
    "splitter",
    [
        {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, SPACES]},
        SPACES | {"split": True},
        SPACES | {"split": False},
    ],
)
def test_a_word_ends_at_any_white_space_and_not_between_its_pieces(splitter):
    pieces = ["<unk>", "▁ada", "ada", "m", "▁", "met", "\n", "a", "b", "c"]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]}
    saved = TOKENIZER | {"pre_tokenizer": splitter, "model": model, "post_processor": None}
    text, words = "adam\nadam met", {}
    located = Tokenizer(json.dumps(saved)).locate(text)
    for (start, end), word in zip(located.spans, located.words, strict=True):
        words[word] = words.get(word, set()) | set(range(start, end))
    spelt = ["".join(text[n] for n in sorted(places)).strip() for places in words.values()]
    assert list(filter(None, spelt)) == ["adam", "adam", "met"]
