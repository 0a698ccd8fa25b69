"""python with_faster_whisper.py MODEL FILE...: prints the seconds and the texts, as JSON.

It runs in int8 on one thread, greedily, with the language given and with no HTTP.
"""

import json
import sys
import time

from faster_whisper import WhisperModel

model = WhisperModel(sys.argv[1], "cpu", compute_type="int8", cpu_threads=1)


def transcribe(path: str) -> str:
    segments, _ = model.transcribe(path, language="en", beam_size=1, without_timestamps=True)
    return "".join(segment.text for segment in segments)


transcribe(sys.argv[2])
began = time.perf_counter()
texts = [transcribe(path) for path in sys.argv[2:]]
print(json.dumps([time.perf_counter() - began, texts]))
