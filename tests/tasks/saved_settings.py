"""Real models' files, each case with settings that change what the transformer is given."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

TOKENS = Path(__file__).with_suffix(".json")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
_TEXTS = ["Héllo World, 茶园 [SEP] a <mask> </s> zorblat", "one two three four five six seven " * 4]

_MODEL, _TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
_TOKENIZER = "tokenizer_config.json"
_PROMPT = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
CASES = {
    "as saved": (MINILM, {}),
    "default prompt": (MINILM, {_MODEL: _PROMPT}),
    "cut on the left": (MINILM, {_TOKENIZER: {"truncation_side": "left"}}),
    "cut on the left by tokenizer.json": (
        ROBERTA,
        {
            "tokenizer.json": {
                "truncation": {
                    "direction": "Left",
                    "max_length": 9,
                    "strategy": "LongestFirst",
                    "stride": 0,
                }
            }
        },
    ),
    "cased": (MINILM, {_TOKENIZER: {"do_lower_case": False}}),
    "accents kept": (MINILM, {_TOKENIZER: {"strip_accents": False}}),
    "chinese unsplit": (MINILM, {_TOKENIZER: {"tokenize_chinese_chars": False}}),
    "special tokens split": (MINILM, {_TOKENIZER: {"split_special_tokens": True}}),
    "added word": (MINILM, {"added_tokens.json": {"zorblat": 30522}}),
    "added special word": (MINILM, {_TOKENIZER: {"additional_special_tokens": ["zorblat"]}}),
    "tokenizer arguments": (
        MINILM,
        {_TRANSFORMER: {"tokenizer_args": {"model_max_length": 9, "truncation_side": "left"}}},
    ),
    "length of the call": (
        MINILM,
        {_TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 7}}}},
    ),
    "bytes": (ROBERTA, {}),
    "lowered": (ROBERTA, {_TRANSFORMER: {"do_lower_case": True}}),
    "prefix space": (ROBERTA, {_TOKENIZER: {"add_prefix_space": True}}),
    "mask ignores its flags": (
        ROBERTA,
        {_TOKENIZER: {"added_tokens_decoder": {"50264": {"content": "<mask>", **_FLAGS}}}},
    ),
    "end takes its space": (
        ROBERTA,
        {_TOKENIZER: {"added_tokens_decoder": {"2": _FLAGS | {"content": "</s>", "lstrip": True}}}},
    ),
    "pairs": (MARCO, {}),
    "pairs with a prompt": (MARCO, {_MODEL: _PROMPT}),
    "pairs cut on the left": (MARCO, {_TOKENIZER: {"truncation_side": "left"}}),
    "pairs without types": (
        MARCO,
        {_TOKENIZER: {"model_input_names": ["input_ids", "attention_mask"]}},
    ),
}


def texts(case):
    return [tuple(_TEXTS)] if CASES[case][0] == MARCO else _TEXTS


def write_case(case, folder):
    """Everything but the weights."""
    source, changes = CASES[case]
    files = {
        name: json.loads(Path(hf_hub_download(source, name)).read_text())
        for name in ("config.json", "tokenizer.json", _TOKENIZER)
    }
    modules = {"Transformer": ""} | ({} if source == MARCO else {"Pooling": "1_Pooling"})
    files |= {
        _MODEL: {"model_type": "CrossEncoder" if source == MARCO else "SentenceTransformer"},
        _TRANSFORMER: {"max_seq_length": 26},
        "1_Pooling/config.json": {"embedding_dimension": 384, "pooling_mode": "mean"},
    }
    if source == MARCO:
        files[_TRANSFORMER]["transformer_task"] = "sequence-classification"
    (folder / "1_Pooling").mkdir()
    for name in files | changes:
        (folder / name).write_text(json.dumps(files.get(name, {}) | changes.get(name, {})))
    listed = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in modules.items()
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder
