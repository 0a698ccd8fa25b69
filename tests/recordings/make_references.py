"""Writes references.json and features.npy: what transformers makes of the recordings here.

python tests/recordings/make_references.py     # needs torch, transformers and av
"""

import json
from pathlib import Path

import av
import numpy as np
import transformers

HERE = Path(__file__).parent
PROMPT = "SPADES, CLUBS AND HEARTS."
JOINED = ["austen-870", "austen-880", "austen-930", "go-forward", "cards-5"]
# By name: the model, the recording, and what the caller says about it.
VARIANTS = {
    "german": ("openai/whisper-tiny", "austen-880", {"language": "de"}),
    "prompted": ("openai/whisper-tiny", "cards-5", {"language": "en", "prompt": PROMPT}),
    "english-only": ("openai/whisper-tiny.en", "austen-870", {}),
}


def samples(name):
    resampler = av.AudioResampler(format="flt", rate=16000)
    with av.open(HERE / f"{name}.ogg") as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([f.to_ndarray()[0] for one in frames for f in resampler.resample(one)])


def transcribe(repository, audio, prompt=None, task="transcribe", **options):
    processor = transformers.WhisperProcessor.from_pretrained(repository)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(repository)
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    if model.generation_config.is_multilingual:
        options["task"] = task
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    tokens = model.generate(features, do_sample=False, num_beams=1, **options)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


def segments(audio):
    """By transformers' own loop over a long recording, which moves on by the timestamps."""
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    options = {"return_timestamps": True, "return_segments": True, "do_sample": False}
    return [
        [
            round(float(s["start"]), 2),
            round(float(s["end"]), 2),
            processor.decode(s["tokens"], True),
        ]
        for s in model.generate(features, task="transcribe", **options)["segments"][0]
    ]


def timed_words(audio, repository="openai/whisper-tiny"):
    pipeline = transformers.pipeline("automatic-speech-recognition", repository)
    options = {"task": "transcribe", "num_beams": 1}
    chunks = pipeline(audio, return_timestamps="word", generate_kwargs=options)["chunks"]
    return [[chunk["text"], *chunk["timestamp"]] for chunk in chunks]


def main():
    names = sorted(path.stem for path in HERE.glob("*.ogg"))
    references = {
        "transformers": transformers.__version__,
        "prompt": PROMPT,
        "plain": {name: transcribe("openai/whisper-tiny", samples(name)) for name in names},
    }
    for variant, (repository, name, options) in VARIANTS.items():
        references[variant] = {name: transcribe(repository, samples(name), **options)}
    pause = np.zeros(16000, np.float32)
    joined = np.concatenate([part for name in JOINED for part in (samples(name), pause)])
    references["joined"] = JOINED
    references["timed"] = {name: segments(samples(name)) for name in names}
    references["timed"]["joined"] = segments(joined)
    references["words"] = {"austen-870": timed_words(samples("austen-870"))}
    told = {"task": "translate", "language": "de"}
    references["translated"] = transcribe("openai/whisper-tiny", samples("cards-5"), **told)
    (HERE / "references.json").write_text(json.dumps(references, indent=2) + "\n")

    # A rising tone, which crosses every mel band. Every tenth frame of its first 1.2 s is kept.
    sweep = np.sin(np.pi * 8000 * (np.arange(16000) / 16000) ** 2).astype(np.float32)
    extractors = [transformers.WhisperFeatureExtractor(feature_size=mels) for mels in (80, 128)]
    features = [each(sweep, sampling_rate=16000).input_features[0] for each in extractors]
    np.save(HERE / "features.npy", np.concatenate(features)[:, :120:10])


if __name__ == "__main__":
    main()
