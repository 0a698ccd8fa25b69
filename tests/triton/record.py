"""Rewrites answers.json with what the real Triton says: python -m tests.triton.record"""

import json
import tempfile
from pathlib import Path

from benchmarks.triton_server import triton_serving
from tests.triton.cases import CASES, HERE, answers, write_repositories


def main():
    with tempfile.TemporaryDirectory() as scratch:
        repositories = write_repositories(Path(scratch))
        with triton_serving(
            *repositories, HERE / "broken", flags=["--exit-on-error=false"]
        ) as server:
            address = f"127.0.0.1:{server.port}"
            index = server.http.post("/v2/repository/index").json()
            found = {
                "version": server.http.get("/v2").json()["version"],
                "refused": sorted(row["name"] for row in index if row.get("state") != "READY"),
                "answers": {name: answers(address, server.grpc_address, name) for name in CASES},
            }
    (HERE / "answers.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
