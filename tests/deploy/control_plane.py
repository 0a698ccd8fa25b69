"""etcd, kube-apiserver and kube-controller-manager on loopback. With no kubelet, no pod runs."""

import base64
import contextlib
import json
import secrets
import ssl
import subprocess
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.deploy.programs import run, running
from tests.serving import free_port, wait_until

CONTROLLERS = "deployment,replicaset,job,garbagecollector,horizontalpodautoscaling,disruption"
METRICS_API = "custom.metrics.k8s.io/v1beta2"


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))


def apply(documents, *flags):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
    return kubectl("apply", "--validate=strict", *flags, "--filename=-", input=text)


@contextlib.contextmanager
def control_plane(folder):
    """Writes folder/kubeconfig, which KUBECONFIG must name."""
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    token, key = secrets.token_hex(16), folder / "accounts.key"
    run("openssl", "genrsa", "-out", key, "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    store = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    store += [f"--listen-peer-urls=http://127.0.0.1:{peer}", f"--data-dir={folder}/etcd"]
    api = [f"--etcd-servers={etcd}", f"--secure-port={port}", f"--cert-dir={folder}"]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]
    api += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"]
    api += [f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"]
    api += ["--service-account-issuer=test", f"--service-account-key-file={key}"]
    api += [f"--service-account-signing-key-file={key}"]
    manager = [f"--kubeconfig={folder}/kubeconfig", "--secure-port=0", "--leader-elect=false"]
    manager += [f"--controllers={CONTROLLERS}", f"--flex-volume-plugin-dir={folder}/flex"]
    manager += ["--horizontal-pod-autoscaler-sync-period=2s"]
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    configuration = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(configuration))
    ask = ["kubectl", "get", "--raw=/readyz"]
    with (
        running("etcd", *store, log=folder / "etcd.log"),
        running("kube-apiserver", *api, log=folder / "api.log"),
    ):
        wait_until(lambda: subprocess.run(ask, capture_output=True).returncode == 0, 180)
        with running("kube-controller-manager", *manager, log=folder / "manager.log"):
            yield


class _Adapter(BaseHTTPRequestHandler):
    """Stands in for prometheus-adapter: `server.loads` is ortserve_load by pod."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        body = None
        if path == f"/apis/{METRICS_API}":
            resource = {"name": "pods/ortserve_load", "namespaced": True, "verbs": ["get"]}
            resources = [resource | {"kind": "MetricValueList"}]
            body = {"kind": "APIResourceList", "groupVersion": METRICS_API, "resources": resources}
        elif path.endswith("/ortserve_load"):
            items = [self._item(path.split("/")[5], *pair) for pair in self.server.loads.items()]
            body = {"kind": "MetricValueList", "apiVersion": METRICS_API, "items": items}
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def _item(self, namespace, pod, load):
        return {
            "describedObject": {"kind": "Pod", "namespace": namespace, "name": pod},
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
    server.socket, server.loads = context.wrap_socket(server.socket, server_side=True), {}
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
