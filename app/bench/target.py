"""The server under test: one that is running, or one started for the purpose."""

import contextlib
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ortserve.app.errors import UserError
from ortserve.app.metrics.ledger import STAGES


class Target:
    def __init__(self, url: str, api_key: str | None) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UserError("The API key may hold only printable ASCII characters.")
        self.url = url.rstrip("/")
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(headers=self.headers, timeout=120, trust_env=False)

    def request(self, path: str, body: bytes | None = None, **options: Any) -> httpx.Response:
        """A GET, or with a body a POST, that must succeed."""
        method = "GET" if body is None else "POST"
        try:
            response = self._http.request(method, self.url + path, content=body, **options)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"Cannot reach {self.url}: {error}") from None
        if response.status_code != 200:
            raise UserError(f"{method} {path} got {response.status_code}: {response.text[:500]!r}")
        return response

    def json(self, path: str, body: bytes | None = None) -> Any:
        try:
            return self.request(path, body).json()
        except ValueError:
            raise UserError(f"{self.url}{path} did not answer in JSON.") from None

    def only_model(self) -> str:
        index = self.json("/v2/repository/index", b'{"ready": true}')
        names = sorted({str(entry["name"]) for entry in index})
        if len(names) != 1:
            raise UserError(f"Choose a model with --model: the server has {names}.")
        return names[0]

    def status(self) -> Any:
        """None from a server that is not ortserve."""
        with contextlib.suppress(UserError):
            status = self.json("/status")
            if isinstance(status, dict) and "bottleneck" in status:
                return status
        return None

    def stage_totals(self, model: str) -> dict[str, float]:
        """Seconds so far in each stage, and the counts that they are of."""
        totals = dict.fromkeys([*STAGES, "requests", "rows", "batches"], 0.0)
        names = {
            "ortserve_request_seconds_count": "requests",
            "ortserve_batch_rows_sum": "rows",
            "ortserve_batch_rows_count": "batches",
        }
        for family in text_string_to_metric_families(self.request("/metrics").text):
            for name, labels, value, *_ in family.samples:
                key = labels["stage"] if name == "ortserve_stage_seconds_sum" else names.get(name)
                if key and labels["model"] == model:
                    totals[key] = value
        return totals
