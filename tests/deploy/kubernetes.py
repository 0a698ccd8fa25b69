"""Talks to the cluster that cluster/run has started."""

import base64
import contextlib
import json
import ssl
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.programs import run

METRICS_API = "custom.metrics.k8s.io/v1beta2"


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))


def apply(documents, *flags):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
    return kubectl("apply", "--validate=strict", *flags, "--filename=-", input=text)


def restricted(name):
    """Makes a namespace that enforces the restricted profile, and gives its flag."""
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}])
    return f"--namespace={name}"


def pods(namespace):
    """By name. It pauses, since it is polled."""
    time.sleep(0.5)
    return {pod["metadata"]["name"]: pod for pod in get("pods", namespace)["items"]}


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def metric_of(pod, name):
    text = httpx.get(f"http://{pod['status']['podIP']}:9090/metrics", trust_env=False).text
    families = text_string_to_metric_families(text)
    return sum(each.value for family in families for each in family.samples if each.name == name)


class _Adapter(BaseHTTPRequestHandler):
    """Stands in for Prometheus and its adapter: when asked, it reads each pod's ortserve_load."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        body = None
        if path == f"/apis/{METRICS_API}":
            resource = {"name": "pods/ortserve_load", "namespaced": True, "verbs": ["get"]}
            resources = [resource | {"kind": "MetricValueList"}]
            body = {"kind": "APIResourceList", "groupVersion": METRICS_API, "resources": resources}
        elif path.endswith("/ortserve_load"):
            found = pods(f"--namespace={path.split('/')[5]}").values()
            items = [self._item(pod) for pod in found if is_ready(pod)]
            body = {"kind": "MetricValueList", "apiVersion": METRICS_API, "items": items}
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def _item(self, pod):
        load, metadata = metric_of(pod, "ortserve_load"), pod["metadata"]
        self.server.loads.append(load)
        return {
            "describedObject": {"kind": "Pod"} | {k: metadata[k] for k in ("namespace", "name")},
            "metric": {"name": "ortserve_load"},
            "timestamp": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "value": f"{round(load * 1000)}m",
        }

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def metrics_adapter(folder):
    key, certificate = folder / "adapter.key", folder / "adapter.crt"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=adapter"),
        *("-addext", "subjectAltName=DNS:adapter.default.svc", "-keyout", key, "-out", certificate),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Adapter)
    server.socket, server.loads = context.wrap_socket(server.socket, server_side=True), []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    group, version = METRICS_API.split("/")
    spec = {"group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100}
    spec["service"] = {"name": "adapter", "namespace": "default", "port": server.server_port}
    spec["caBundle"] = base64.b64encode(certificate.read_bytes()).decode()
    kubectl("create", "service", "externalname", "adapter", "--external-name=127.0.0.1")
    header = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
    apply([header | {"metadata": {"name": f"{version}.{group}"}, "spec": spec}])
    try:
        yield server
    finally:
        kubectl("delete", "apiservice", f"{version}.{group}")
        server.shutdown()
