"""Every variant of the chart on a real API server. check_pods.py runs the pods."""

import json
import os

import pytest

from tests.deploy.chart import VARIANTS, arguments_of, helm, only, pod_of, render
from tests.deploy.kubernetes import apply, kubectl, pods, restricted
from tests.deploy.programs import TOOLS, run, running
from tests.serving import free_port, wait_until

CUSTOM = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}
VALIDATE = """
import json, sys
from cloudcoil.models.keda.v1alpha1 import ScaledObject
from cloudcoil.models.prometheus_operator.v1 import PrometheusRule, ServiceMonitor
document = json.load(sys.stdin)
globals()[document["kind"]].model_validate(document, extra="forbid")
"""


def definition(kind, api):
    """No package ships the operators' own, so this one takes anything, and VALIDATE checks."""
    (group, version), plural = api.split("/"), kind.lower() + "s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
    header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return header | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


@pytest.fixture(scope="module")
def cluster():
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    apply([runtime | {"metadata": {"name": "nvidia"}}])
    apply([definition(kind, api) for kind, api in CUSTOM.items()])
    kubectl("create", "priorityclass", "serving", "--value=1000")
    print("\n" + json.loads(kubectl("get", "--raw=/version"))["gitVersion"])


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_accepted_installed_and_upgraded_and_its_pods_admitted(cluster, name):
    # No node fits, since most variants name images and volumes that are not here.
    namespace, values = restricted(name), VARIANTS[name] | {"nodeSelector": {"node": "none"}}
    documents = render(values)
    apply(documents, namespace, "--dry-run=server", "--warnings-as-errors")
    workloads = sum(document["kind"] in ("Deployment", "Job") for document in documents)
    for command, step in (("install", "first"), ("upgrade", "second")):
        helm(command, "demo", namespace, values=values | {"podLabels": {"step": step}})

        def owners(step=step):
            found = [pod["metadata"] for pod in pods(namespace).values()]
            return {p["ownerReferences"][0]["uid"] for p in found if p["labels"]["step"] == step}

        wait_until(lambda: len(owners()) == workloads)
    run("helm", "uninstall", "demo", namespace)


@pytest.mark.parametrize("release", ["ortserve", "1.5", "a" * 53])
def test_any_release_name_gives_valid_names(cluster, release):
    values = VARIANTS["operators"] | VARIANTS["merge"]
    apply(render(values, release), restricted("names"), "--dry-run=server", "--warnings-as-errors")


def test_the_profile_is_really_enforced(cluster):
    documents = render({"podSecurityContext": {"runAsUser": 0}})
    with pytest.raises(AssertionError, match="violate PodSecurity"):
        apply(documents, restricted("root"), "--dry-run=server", "--warnings-as-errors")


@pytest.mark.parametrize("kind", CUSTOM)
def test_a_custom_resource_fits_its_operators_model(kind):
    document = only(render(VARIANTS["operators"]), kind)
    validate = (TOOLS / "operators/bin/python", "-c", VALIDATE)
    run(*validate, input=json.dumps(document))
    document["spec"]["misspelt"] = 1
    with pytest.raises(AssertionError, match="Extra inputs"):
        run(*validate, input=json.dumps(document))


def test_the_init_containers_command_copies_a_bucket_and_refuses_an_empty_one(tmp_path):
    (tmp_path / "s3/store/live/1").mkdir(parents=True)
    (tmp_path / "s3/store/live/1/model.onnx").write_text("weights")
    address = f"127.0.0.1:{free_port()}"
    secret = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "open-sesame"}
    secret |= {"RCLONE_S3_PROVIDER": "Other", "RCLONE_S3_ENDPOINT": f"http://{address}"}
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **secret}
    environment["AWS_EC2_METADATA_DISABLED"] = "true"

    def fetch(url):
        [container] = pod_of(render({"bucket": {"url": url}}))["initContainers"]
        source, _ = arguments_of(container)
        run(*container["command"], source, tmp_path / "models", env=environment)

    store = ("rclone", "serve", "s3", tmp_path / "s3", f"--addr={address}")
    with running(*store, "--auth-key=reader,open-sesame", log=tmp_path / "log"):
        wait_until(lambda: "Starting s3 server" in (tmp_path / "log").read_text())
        # A pod may run its init container again, over the same volume.
        for _ in range(2):
            fetch("s3://store/live")
        assert (tmp_path / "models/1/model.onnx").read_text() == "weights"
        with pytest.raises(AssertionError):
            fetch("s3://store/misspelt")
