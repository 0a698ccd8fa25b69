"""`ortserve export` of fine-tuned speech models, served beside transformers' pipeline."""

import json

import pytest
import transformers as hf

from ortserve.app.errors import UserError
from ortserve.app.export import export_model
from tests.export.originals import seeded
from tests.serving import serving
from tests.speech import recording, samples_of

CLIP = "cards-5"


def save_whisper(folder):
    """As a trainer leaves it, with its language by name, and without the control tokens."""
    sizes = {"d_model": 16, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes |= {"encoder_layers": 1, "encoder_attention_heads": 2}
    sizes |= {"decoder_layers": 1, "decoder_attention_heads": 2}
    config = hf.AutoConfig.from_pretrained("openai/whisper-tiny", **sizes)
    model = seeded(hf.WhisperForConditionalGeneration(config))
    model.generation_config = hf.GenerationConfig.from_pretrained("openai/whisper-tiny")
    for key, value in {"language": "german", "task": "transcribe", "max_new_tokens": 8}.items():
        setattr(model.generation_config, key, value)
    for part in (model, hf.AutoProcessor.from_pretrained("openai/whisper-tiny")):
        part.save_pretrained(folder)
    processor = hf.AutoProcessor.from_pretrained(folder)
    features = processor(samples_of(CLIP), sampling_rate=16000, return_tensors="pt")
    tokens = model.generate(features.input_features, temperature=0.0)
    saved = json.loads((path := folder / "generation_config.json").read_text())
    kept = {key: value for key, value in saved.items() if not key.endswith("_to_id")}
    # Random weights are never sure, and transformers tries no hotter.
    path.write_text(json.dumps(kept | {"temperature": [0]}))
    return {"text": processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()}


def save_wav2vec2(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "conv_dim": [8] * 7}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    model = seeded(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**sizes)))
    # Unlike transformers, we write no <s>, </s> or <unk>. Spaces are made likelier.
    model.lm_head.bias.data[1:4] = -1e3
    model.lm_head.weight.data[4] *= 3
    for part in (model, hf.AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h")):
        part.save_pretrained(folder)
    pipeline = hf.pipeline("automatic-speech-recognition", str(folder))
    return pipeline(samples_of(CLIP), return_timestamps="word")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root, expected = tmp_path_factory.mktemp("speech"), {}
    for name, save in {"whisper": save_whisper, "wav2vec2": save_wav2vec2}.items():
        expected[name] = save(root / "originals" / name)
    export_model(str(root / "originals/wav2vec2"), root / "wav2vec2", None, print)
    # The server exports Whisper by itself.
    with serving(root / "originals/whisper", root / "wav2vec2", "--deadline-ms", 60_000) as server:

        def heard(name, **fields):
            form = {"files": {"file": recording(CLIP)}, "data": fields}
            return server.http.post(f"/models/{name}", **form).raise_for_status().json()

        assert "random inputs cannot run it" not in server.log()
        yield heard, expected


def test_a_fine_tuned_whisper_writes_what_its_original_does(exported):
    heard, expected = exported
    assert expected["whisper"]["text"]
    assert heard("whisper") == expected["whisper"]


def test_a_ctc_model_gives_the_pipelines_words_and_times(exported):
    heard, expected = exported
    ours, theirs = (
        each["chunks"]
        for each in (heard("wav2vec2", return_timestamps="word"), expected["wav2vec2"])
    )
    assert len(theirs) > 3
    assert [each["text"].strip() for each in ours] == [each["text"] for each in theirs]
    for own, other in zip(ours, theirs, strict=True):
        assert own["timestamp"] == pytest.approx(other["timestamp"], abs=0.011)


def test_a_checkpoint_without_its_tokenizer_is_told_how_to_save_it(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 0, "conv_dim": [2] * 7}
    hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path / "original")
    with pytest.raises(UserError, match=r"processor\.save_pretrained"):
        export_model(str(tmp_path / "original"), tmp_path / "out", None, print)
