"""Tiny decoders whose windows, rotary scalings and biases change within their context."""

import numpy as np
import pytest
import torch
import transformers as hf

from ortserve.app.catalogue.reading import read_folder
from ortserve.app.export import export_model
from ortserve.workers.runner import Device
from ortserve.workers.runners.generation.sampler_graph import SamplingRule
from ortserve.workers.runners.generation.text import open_generator
from tests.export.originals import seeded
from tests.generation import unpack

CONTEXT = 160
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
}
MIXED = {**LLAMA, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}


def rope(kind, turn, **settings):
    fixed = {"rope_type": kind, "rope_theta": 100.0, "original_max_position_embeddings": turn}
    return {"rope_parameters": fixed | settings}


# Each takes the position at which its attention changes.
ARCHITECTURES = {
    "gpt-neo": lambda turn: hf.GPTNeoConfig(
        hidden_size=16,
        num_heads=2,
        num_layers=2,
        attention_types=[[["global", "local"], 1]],
        window_size=turn,
        max_position_embeddings=CONTEXT,
    ),
    "mistral": lambda turn: hf.MistralConfig(**LLAMA, sliding_window=turn),
    "qwen2": lambda turn: hf.Qwen2Config(**MIXED, use_sliding_window=True, sliding_window=turn),
    "qwen3": lambda turn: hf.Qwen3Config(**LLAMA, head_dim=16, **rope("yarn", turn, factor=4.0)),
    "gemma2": lambda turn: hf.Gemma2Config(
        **MIXED, sliding_window=turn, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    ),
    "gemma3": lambda turn: hf.Gemma3TextConfig(
        **MIXED, sliding_window=turn, query_pre_attn_scalar=16
    ),
    "llama3": lambda turn: hf.LlamaConfig(
        **LLAMA, **rope("llama3", turn, factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
    ),
    "phi3": lambda turn: hf.Phi3Config(
        **LLAMA,
        original_max_position_embeddings=turn,
        **rope("longrope", turn, short_factor=[1.0] * 8, long_factor=[3.0] * 8),
    ),
    "bloom": lambda _: hf.BloomConfig(
        hidden_size=16, n_layer=2, n_head=2, max_position_embeddings=CONTEXT
    ),
}


def exported(name, turn, root):
    config = ARCHITECTURES[name](turn)
    tokenizer = hf.AutoTokenizer.from_pretrained(unpack("llama", root))
    config.update({"vocab_size": len(tokenizer), "eos_token_id": 2, "pad_token_id": 1})
    network = seeded(hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), 0.3)
    for part in (network, tokenizer):
        part.save_pretrained(root / "original")
    export_model(str(root / "original"), root / name, None, print)
    (root / name / "model.yaml").write_text("task: generation\nmax_rows: 3\n")
    return network, read_folder(name, root / name, "fp32")[0].load_spec


def stepped(decoder, prompts):
    """The next logits of prompts that share one step."""
    for row, prompt in enumerate(prompts):
        decoder.open(row, None)
        for start in range(0, len(prompt) - 1, 50):
            decoder.feed(row, prompt[:-1][start : start + 50], start)
    last, starts = [prompt[-1] for prompt in prompts], [len(prompt) - 1 for prompt in prompts]
    decoder.step(last, starts, [SamplingRule()] * len(prompts), None)
    return decoder.logits(len(prompts))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(ARCHITECTURES)))
def test_steps_are_the_originals_over_the_whole_context(tmp_path, monkeypatch, seed, name):
    rng = np.random.default_rng(seed)
    turn = int(rng.integers(40, 70))
    network, load_spec = exported(name, turn, tmp_path)
    # Past its turn, LongRoPE changes the angles of the keys that are already cached.
    context = turn if name == "phi3" else CONTEXT
    lengths = int(rng.integers(1, 8)), context // 2, context
    prompts = [rng.integers(3, 200, length).tolist() for length in lengths]
    with torch.no_grad():
        expected = np.stack([network(torch.tensor([each])).logits[0, -1] for each in prompts])
    for as_on_a_gpu in "01":
        monkeypatch.setenv("ORTSERVE_REHEARSE_GPU", as_on_a_gpu)
        generator, traits, _ = open_generator(load_spec, None, Device("cpu", 1))
        assert traits.context == context
        logits = stepped(generator.decoder, prompts)
        generator.close()
        np.testing.assert_allclose(logits, expected, atol=2e-3)
        assert logits.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
