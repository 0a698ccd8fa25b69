"""Makes the tiny language models of these tests with optimum-onnx 0.1, and their references.

Weights are random and tokens are single bytes, so most characters take several tokens.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from optimum.exporters.onnx import main_export

HERE = Path(__file__).parent
PROMPTS = ["a", "Hello there", "Zoë flew to São Paulo, 北京 and back. " * 4, "1 2 3 4 5 6 7 8 9"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
COMMON = {"vocab_size": 258, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
CONFIGS = {
    "gpt2": hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=512, initializer_range=0.3),
    "llama": hf.LlamaConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
    ),
    "t5": hf.T5Config(
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        initializer_factor=2.0,
        tie_word_embeddings=False,
    ),
    "bart": hf.BartConfig(
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        init_std=0.3,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        max_position_embeddings=256,
        forced_eos_token_id=None,
    ),
}


def tokenizer():
    level = tokenizers.pre_tokenizers.ByteLevel
    words = ["<pad>", "<end>", *sorted(level.alphabet())]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
    made.pre_tokenizer, made.decoder = level(False), tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=made, pad_token="<pad>", eos_token="<end>")


def make(name, config, folder):
    config.update(COMMON)
    torch.manual_seed(0)
    pair = config.is_encoder_decoder
    model = (hf.AutoModelForSeq2SeqLM if pair else hf.AutoModelForCausalLM).from_config(config)
    words = tokenizer()
    words.chat_template = TEMPLATE if name == "llama" else None
    for part in (model.eval(), words):
        part.save_pretrained(folder / "original")
    task = f"{'text2text' if pair else 'text'}-generation-with-past"
    main_export(str(folder / "original"), folder / name, task=task, do_validation=False)
    for unmerged in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (folder / name / unmerged).unlink(missing_ok=True)
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(folder / name, name)

    def greedy(ids):
        written = model.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)
        tokens = written[0, 1 if pair else len(ids) :].tolist()
        text = words.decode(tokens, skip_special_tokens=True)
        return {"prompt_tokens": ids, "tokens": tokens, "text": text}

    cases = [{"prompt": text, **greedy(words(text).input_ids)} for text in PROMPTS]
    if words.chat_template:
        messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
        ids = words.apply_chat_template(messages, add_generation_prompt=True)
        cases.append({"messages": messages, **greedy(ids)})
    return cases


if __name__ == "__main__":
    references = {}
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            references[name] = make(name, config, Path(folder))
    (HERE / "references.json").write_text(json.dumps(references) + "\n")
