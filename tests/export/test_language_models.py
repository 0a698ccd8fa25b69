"""`ortserve export` of language models, served beside the original's `generate`."""

import pytest
import transformers as hf

from ortserve.app.export import export_model
from tests.export.originals import BYTE_LEVEL, seeded
from tests.serving import serving

PROMPT = "Zoë flew to São Paulo and"
CONFIGS = {
    "gpt2": hf.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=64),
    "llama": hf.LlamaConfig(
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
    "t5": hf.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root, texts = tmp_path_factory.mktemp("language"), {}
    tokenizer = hf.AutoTokenizer.from_pretrained(BYTE_LEVEL, model_max_length=64)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    for name, config in CONFIGS.items():
        ids = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
        config.update(ids | {"vocab_size": len(tokenizer), "decoder_start_token_id": 1})
        paired = config.is_encoder_decoder
        kind = hf.AutoModelForSeq2SeqLM if paired else hf.AutoModelForCausalLM
        model = seeded(kind.from_config(config))
        for part in (model, tokenizer):
            part.save_pretrained(root / "originals" / name)
        export_model(str(root / "originals" / name), root / name, None, print)
        written = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        tokens = written[0, 1 if paired else inputs.input_ids.shape[1] :]
        texts[name] = tokenizer.decode(tokens, True, clean_up_tokenization_spaces=False)
    with serving(*(root / name for name in CONFIGS)) as server:
        yield server, texts


@pytest.mark.parametrize("name", CONFIGS)
def test_an_export_writes_what_its_original_does(exported, name):
    server, texts = exported
    body = {"model": name, "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["text"] == texts[name]
