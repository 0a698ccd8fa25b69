import subprocess
import sys

PROGRAM = r"""
from ortserve.workers.ipc.logs import LogStyle, configure_logging, log
configure_logging(LogStyle(), "ingress 0")
log.info("unknown model '%s'", "a\nINFO forged\x1b[2J\ud800", extra={"request_id": "7"})
"""


def test_a_clients_text_cannot_forge_a_line():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert line.endswith(r"ingress 0: unknown model 'a\nINFO forged\x1b[2J\ud800' (request 7)")
