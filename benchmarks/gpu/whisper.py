"""whisper-tiny's windows a second. With random weights, it writes each to its limit of tokens."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.exports import write_whisper
from tests.serving import serving
from tests.speech import recording
from tests.traps import metric

CONNECTIONS = {"cpu": 1, "cuda": 64}


def compare(models, device, effort):
    print("\n| whisper-tiny | Windows a second | Tokens a window |\n| --- | --: | --: |")
    with tempfile.TemporaryDirectory() as root:
        folder = write_whisper(root)
        for precision in effort.precisions:
            flags = "--device", device.kind, "--precision", precision, "--deadline-ms", "60000"
            with serving(folder, *flags) as server:
                rate, tokens = _measure(server, CONNECTIONS[device.kind], 2 * effort.rounds)
            print(f"| {precision} | {rate:.1f} | {tokens:.0f} |")


def _measure(server, connections, rounds):
    # One window.
    form = {
        "files": {"file": recording("cards-1")},
        "data": {"language": "en"},
    }

    def hear(_):
        server.http.post("/v1/audio/transcriptions", **form).raise_for_status()

    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(hear, range(connections)))
        started = time.monotonic()
        count = len(list(pool.map(hear, range(connections * rounds))))
        seconds = time.monotonic() - started
    return count / seconds, metric(server, "ortserve_generated_tokens_total") / (
        count + connections
    )
