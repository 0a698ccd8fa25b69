"""What needs no cluster. check_cluster.py gives the same variants to a real API server."""

import re
import tomllib

import httpx
import numpy as np
import pytest
import yaml

from tests import graphs, rpc
from tests.certificates import Authority
from tests.deploy.chart import CHART, VARIANTS, arguments_of, helm, only, pod_of, render
from tests.deploy.programs import ROOT
from tests.serving import free_port, ortserve, serving, wait_until


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_passes_lint_and_mounts_only_its_own_volumes(name):
    helm("lint", "--strict", values=VARIANTS[name])
    workloads = [d for d in render(VARIANTS[name]) if d["kind"] in ("Deployment", "Job")]
    assert workloads
    for pod in (workload["spec"]["template"]["spec"] for workload in workloads):
        containers = pod["containers"] + pod.get("initContainers", [])
        mounted = {mount["name"] for c in containers for mount in c["volumeMounts"]}
        assert mounted == {volume["name"] for volume in pod["volumes"]}
        assert all(c["securityContext"]["readOnlyRootFilesystem"] for c in containers)
        assert pod["enableServiceLinks"] is False


def test_the_values_in_the_manual_render():
    blocks = re.findall(
        r"```yaml\n(models:.*?)```", (ROOT / "docs/how-to/deployment.md").read_text(), re.S
    )
    served, bulk = (render(yaml.safe_load(block)) for block in blocks)
    assert "/models/ranker" in pod_of(served)["containers"][0]["args"]
    assert only(bulk, "Job")["spec"]["completions"] == 8


def test_the_chart_names_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": "a.onnx"}, "model"),
        ({"models": []}, "models"),
        ({"server": {"replica": 3}}, "replica"),
        ({"resources": {"limits": {"memory": "4GB"}}}, "memory"),
        ({"server": {"memory": "4096Mi"}}, "must be below resources.limits.memory"),
        ({"server": {"modelMemory": "2Gi"}, "workers": 2}, "must together be below"),
        ({"bucket": {"url": "store/live"}}, "url"),
        (VARIANTS["bucket"] | {"modelVolume": {"emptyDir": {}}}, "both fill /models"),
        ({"autoscaling": {"kind": "keda"}}, "needs autoscaling.prometheusUrl"),
        ({"autoscaling": {"kind": "hpa", "minReplicas": 11}}, "above autoscaling.maxReplicas"),
        ({"autoscaling": {"targetLoad": 70}}, "targetLoad"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"tls": {"clientCa": {"secret": "clients"}}}, "needs tls.secret"),
        ({"grpc": {"ingress": {"host": "example.com"}}}, "needs grpc.enabled"),
        ({"grpc": {"enabled": True, "port": 80}}, "must differ"),
        ({"bulk": {"enabled": True}}, "needs bulk.volume"),
        (VARIANTS["bulk"] | {"models": ["a", "b"]}, "bulk.model must say"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, cause):
    with pytest.raises(AssertionError) as failure:
        render(values)
    assert cause in str(failure.value).partition("Error:")[2]


@pytest.mark.parametrize(("limit", "share"), [("4Gi", 1024), ("1.5Gi", 384), ("2G", 476)])
def test_requests_get_a_quarter_of_the_memory_limit(limit, share):
    pod = pod_of(render({"resources": {"limits": {"memory": limit}}}))
    assert f"--memory={share}MiB" in pod["containers"][0]["args"]


@pytest.mark.parametrize(
    ("server", "seconds"),
    [({}, 50), ({"deadlineMs": 1500, "preStopSeconds": 3}, 15), ({"drainSeconds": 300}, 320)],
)
def test_the_grace_period_covers_the_pause_and_the_last_deadline(server, seconds):
    assert pod_of(render({"server": server}))["terminationGracePeriodSeconds"] == seconds


def test_a_fleet_gets_its_flags_and_its_buckets_keys():
    [container] = pod_of(render(VARIANTS["fleet"]))["containers"]
    flags = f"--model-memory={1 << 30}", "--cache-size=5000000000", "--keep-going", "--watch"
    assert {*flags, "--allow-bucket-code", "s3://store/live"} <= set(container["args"])
    assert container["envFrom"] == [{"secretRef": {"name": "store"}}]


def test_a_gpu_brings_its_image_device_and_toleration():
    pod = pod_of(render(VARIANTS["gpu"]))
    [container] = pod["containers"]
    assert container["image"].endswith("-cuda") and "--device=cuda" in container["args"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert [toleration["key"] for toleration in pod["tolerations"]] == ["spot", "nvidia.com/gpu"]


def test_an_upgrade_leaves_the_number_of_replicas_to_the_autoscaler():
    assert "replicas" not in only(render(VARIANTS["hpa"]), "Deployment")["spec"]


def test_services_reach_no_bulk_pod_and_expose_no_keyless_port():
    documents = render(VARIANTS["exposed"] | {"bulk": VARIANTS["bulk"]["bulk"]})
    labels = {
        kind: only(documents, kind)["spec"]["template"]["metadata"]["labels"].items()
        for kind in ("Deployment", "Job")
    }
    public, metrics = (d["spec"] for d in documents if d["kind"] == "Service")
    assert [port["targetPort"] for port in public["ports"]] == ["http"]
    for selector in (public["selector"].items(), metrics["selector"].items()):
        assert selector <= labels["Deployment"] and not selector <= labels["Job"]


def test_a_network_policy_with_no_peers_admits_nobody():
    documents = render({"networkPolicy": {"enabled": True, "clients": [], "scrapers": []}})
    assert not only(documents, "NetworkPolicy")["spec"]["ingress"]


def test_a_releases_alerts_watch_its_own_series():
    documents = render(VARIANTS["operators"])
    [relabeling] = only(documents, "ServiceMonitor")["spec"]["endpoints"][0]["relabelings"]
    series = f'namespace="models", job="{relabeling["replacement"]}"'
    rules = only(documents, "PrometheusRule")["spec"]["groups"][0]["rules"]
    assert rules and all(series in rule["expr"] for rule in rules)
    assert series in only(documents, "ScaledObject")["spec"]["triggers"][0]["metadata"]["query"]


def test_the_server_runs_with_the_pods_arguments_and_its_probes_need_no_key(tmp_path):
    model = graphs.save(graphs.scale(2), tmp_path / "a: $(HOME) #/double.onnx")
    values = {"models": [str(model)], "apiKey": {"secret": "key"}}
    [container] = pod_of(render(values))["containers"]
    [secret] = [variable["name"] for variable in container["env"] if "valueFrom" in variable]
    metrics = free_port()
    here = ["--host=127.0.0.1", f"--metrics-port={metrics}"]
    with serving(*arguments_of(container, HOME="/")[1:], *here, env={secret: "sesame\n"}) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
        assert server.http.get("/metrics").status_code == 401
        assert "ortserve_load" in httpx.get(f"http://127.0.0.1:{metrics}", trust_env=False).text
        server.http.headers["Authorization"] = "Bearer sesame"
        assert server.infer("double", x=np.ones((1, 4), np.float32))["y"].tolist() == [[2] * 4]


def test_grpc_is_reached_by_the_service_its_own_ingress_and_the_clients_policy():
    documents = render(VARIANTS["triton"])
    public, _, pods = (d["spec"] for d in documents if d["kind"] == "Service")
    assert [(port["targetPort"], port["port"]) for port in public["ports"]] == [
        ("http", 80),
        ("grpc", 8001),
    ]
    assert (pods["clusterIP"], pods["ports"][0]["targetPort"]) == ("None", "grpc")
    [rule] = only(documents, "Ingress")["spec"]["rules"]
    assert rule["http"]["paths"][0]["backend"]["service"]["port"] == {"name": "grpc"}
    clients, _ = only(documents, "NetworkPolicy")["spec"]["ingress"]
    assert clients["ports"] == [{"port": "http"}, {"port": "grpc"}]


def test_values_without_grpc_and_tls_still_render_and_probes_follow_the_scheme():
    assert render({"grpc": None, "tls": None}) == render({})
    [container] = pod_of(render({"tls": {"secret": "own"}}))["containers"]
    assert container["livenessProbe"]["httpGet"]["scheme"] == "HTTPS"


def test_the_pods_secrets_secure_both_ports_and_its_probes_need_no_certificate(tmp_path):
    model, authority = graphs.save(graphs.scale(2), tmp_path / "double.onnx"), Authority(tmp_path)
    pod = pod_of(render(VARIANTS["triton"] | {"models": [str(model)]}))
    [container], [volume] = pod["containers"], [v for v in pod["volumes"] if v["name"] == "tls"]
    secrets = {
        "own": {"tls.crt": authority.cert, "tls.key": authority.key},
        "clients": {"ca.crt": authority.ca},
    }
    for secret in (source["secret"] for source in volume["projected"]["sources"]):
        for item in secret["items"]:
            (tmp_path / item["path"]).symlink_to(secrets[secret["name"]][item["key"]])
    arguments = [each.replace("=/tls/", f"={tmp_path}/") for each in arguments_of(container)[1:]]
    assert "--grpc-port=8001" in arguments
    here = ["--host=127.0.0.1", f"--metrics-port={(metrics := free_port())}"]
    with serving(*arguments, *here, wait=False, grpc=True) as server:
        wait_until(lambda: "ready at https" in server.log() or server.process.poll())
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            asked = container[probe]["httpGet"]
            assert asked["port"] == "metrics"
            assert server.http.get(f"http://127.0.0.1:{metrics}{asked['path']}").is_success
        message = rpc.request("double", x=np.ones((1, 4), np.float32))
        for certificate, code in ((True, "OK"), (False, "UNAVAILABLE")):
            with authority.channel(server.grpc_address, certificate) as channel:
                assert rpc.status_of(channel, "ModelInfer", message)[0] == code


def test_the_jobs_arguments_give_every_rows_answer(tmp_path):
    rows = np.arange(20, dtype=np.float32).reshape(5, 4)
    np.save(tmp_path / "rows.npy", rows)
    model = graphs.save(graphs.scale(2), tmp_path / "double.onnx")
    for merge in (False, True):
        bulk = VARIANTS["bulk"]["bulk"] | {"shards": 2, "merge": merge}
        documents = render({"models": [str(model)], "workers": 1, "bulk": bulk})
        [container] = pod_of(documents, "Job")["containers"]
        for index in range(only(documents, "Job")["spec"]["completions"]):
            done = ortserve(*arguments_of(container, JOB_COMPLETION_INDEX=str(index)), cwd=tmp_path)
            assert done.returncode == 0, done.stderr
    assert np.array_equal(np.load(tmp_path / "answers.npy"), 2 * rows)
