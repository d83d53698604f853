"""The Kubernetes manifests, against their schemas, each other, and the real command and server."""

import copy
import functools
import operator
import re
from dataclasses import fields

import jsonschema
import pytest
import yaml

from loraplex.launch import cli
from loraplex.launch.server_options import ServerOptions
from loraplex.runtime.settings import Settings
from tests.deploy.schemas import validate
from tests.deploy.traffic import DEPLOY, PATIENCE, connect, scrape
from tests.support.server import gateway_for, wait_for

DOCUMENTS = [
    document
    for path in sorted((DEPLOY / "kubernetes").iterdir())
    for document in yaml.safe_load_all(path.read_text())
]
MANIFESTS = {document["kind"]: document for document in DOCUMENTS}
# No package carries the InferencePool's schema.
WITH_SCHEMA = [document for document in DOCUMENTS if document["kind"] != "InferencePool"]
TEMPLATE = MANIFESTS["Deployment"]["spec"]["template"]
RUNTIME = MANIFESTS["ServingRuntime"]["spec"]
PREDICTOR = MANIFESTS["InferenceService"]["spec"]["predictor"]
PODS = {
    "Deployment": TEMPLATE["spec"] | {"annotations": TEMPLATE["metadata"]["annotations"]},
    "KServe": RUNTIME | PREDICTOR,
}
# Maps whose keys are the author's to choose.
FREE_KEYS = {"annotations", "labels", "matchLabels", "selector", "requests", "limits"}

each_manifest = pytest.mark.parametrize("manifest", WITH_SCHEMA, ids=operator.itemgetter("kind"))
each_pod = pytest.mark.parametrize("pod", PODS.values(), ids=PODS)


def field_paths(value, path=()):
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from field_paths(item, (*path, index))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield (*path, name)
            if name not in FREE_KEYS:
                yield from field_paths(item, (*path, name))


def container_of(pod):
    [container] = pod["containers"]
    return container


def read_command(pod):
    """The model's settings and the server's options, as `serve` reads them."""
    program, *words = (word.replace("{{.Name}}", "smollm2") for word in container_of(pod)["args"])
    args = cli._parser().parse_args(words)
    assert (program, args.run) == ("loraplex", cli._serve)
    settings = Settings.from_parameters(cli._given(args, (x.name for x in fields(Settings))))
    given = cli._given(args, (option.name for option in fields(ServerOptions)))
    return settings, ServerOptions.from_options(given)


def port_number(pod, port):
    names = {x.get("name"): x["containerPort"] for x in container_of(pod)["ports"]}
    return names.get(port, port)


def volume_at(pod, path):
    [name] = (x["name"] for x in container_of(pod)["volumeMounts"] if x["mountPath"] == str(path))
    [volume] = (x for x in pod["volumes"] if x["name"] == name)
    return volume


def scraped(pod, part):
    [value] = (x for name, x in pod["annotations"].items() if name.endswith(f"io/{part}"))
    return value


@each_manifest
def test_it_fits_its_schema(manifest):
    validate(manifest)


@each_manifest
def test_any_misspelt_field_fails(manifest):
    paths = list(field_paths(manifest["spec"], ("spec",)))
    assert paths
    for *parents, name in paths:
        wrong = copy.deepcopy(manifest)
        parent = functools.reduce(operator.getitem, parents, wrong)
        parent[f"{name}x"] = parent[name]
        with pytest.raises(jsonschema.ValidationError, match=f"'{name}x' was unexpected"):
            validate(wrong)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"minReplicas": "1"}, "not of type"), ({"model": {}}, "'modelFormat' is a required")],
)
def test_kserves_types_and_required_fields_are_checked(change, message):
    with pytest.raises(jsonschema.ValidationError, match=message):
        validate(MANIFESTS["InferenceService"] | {"spec": {"predictor": PREDICTOR | change}})


@each_pod
def test_only_the_gateway_is_reachable_and_every_port_is_its(pod):
    container, (_, server) = container_of(pod), read_command(pod)
    assert (server.host, server.address) == ("0.0.0.0", "127.0.0.1")
    ports = [x["containerPort"] for x in container["ports"]]
    ports += [container[f"{x}Probe"]["httpGet"]["port"] for x in ("startup", "readiness")]
    ports += [int(scraped(pod, "port"))]
    assert {port_number(pod, port) for port in ports} == {server.openai_port}
    exposed = re.search(r"^EXPOSE (.*)", (DEPLOY.parent / "Dockerfile").read_text(), re.MULTILINE)
    assert str(server.openai_port) in exposed[1].split()


@each_pod
def test_the_adapters_are_shared_and_shm_is_memory(pod):
    settings, _ = read_command(pod)
    claim = MANIFESTS["PersistentVolumeClaim"]
    volume = volume_at(pod, settings.adapters)
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert volume_at(pod, "/dev/shm")["emptyDir"]["medium"] == "Memory"


@each_pod
def test_kubernetes_leaves_restarts_and_the_drain_to_serve(pod):
    container, (_, server) = container_of(pod), read_command(pod)
    assert "livenessProbe" not in container
    _, wait = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] >= int(wait) + server.drain_seconds + 10


def test_the_manifests_name_each_other_rightly():
    pod, labels = PODS["Deployment"], TEMPLATE["metadata"]["labels"]
    deployment, gateway = MANIFESTS["Deployment"], read_command(pod)[1].openai_port
    service, pool = MANIFESTS["Service"]["spec"], MANIFESTS["InferencePool"]["spec"]
    assert deployment["spec"]["selector"] == pool["selector"] == {"matchLabels": labels}
    assert service["selector"] == labels
    assert [port_number(pod, x["targetPort"]) for x in service["ports"]] == [gateway]
    assert pool["targetPorts"] == [{"number": gateway}]
    assert MANIFESTS["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"] == {
        "apiVersion": deployment["apiVersion"],
        "kind": "Deployment",
        "name": deployment["metadata"]["name"],
    }
    assert PREDICTOR["model"]["runtime"] == MANIFESTS["ServingRuntime"]["metadata"]["name"]
    formats = [x["name"] for x in RUNTIME["supportedModelFormats"]]
    assert PREDICTOR["model"]["modelFormat"]["name"] in formats


def test_a_guarded_server_answers_the_probes_and_the_autoscaler_with_no_key(server):
    metrics = MANIFESTS["HorizontalPodAutoscaler"]["spec"]["metrics"]
    wanted = {metric["pods"]["metric"]["name"] for metric in metrics}
    assert "loraplex_requests_waiting" in wanted
    with gateway_for(server, "--api-key=secret") as url, connect(url) as http:
        assert http.get("/v1/models").status_code == 401
        for pod in PODS.values():
            for probe in ("startupProbe", "readinessProbe"):
                path = container_of(pod)[probe]["httpGet"]["path"]
                wait_for(lambda path=path: http.get(path).status_code == 200, PATIENCE)
            page = functools.partial(scrape, url, scraped(pod, "path"))
            wait_for(lambda page=page: wanted <= {sample.name for sample in page()}, PATIENCE)
