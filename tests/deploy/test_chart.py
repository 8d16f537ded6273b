import json
import re
import tomllib

import pytest

from draftline_server.cli import serve
from draftline_server.cli.flags import Parser
from support.chart import CHART, render
from support.commands import ROOT, Failed

NAME = "chat-draftline"
GPUS = {"resources.limits": {"nvidia.com/gpu": 4}, "engine.tensorParallel": 4}
SHARED_DISK = {"modelCache.kind": "persistent", "modelCache.accessMode": "ReadWriteOnce"}
NO_SURGE = {"rollout.maxSurge": 0, "rollout.maxUnavailable": 1}
SCALING = {"autoscaling.enabled": True}
MUTUAL_TLS = {"tls.secretName": "server", "tls.clientCA.secretName": "callers"}

# What is wrong with each is its last value, which the message must name.
BAD_VALUES = [
    {"replicas": 2},
    {"engine.kvblocks": 100},
    {"engine.model": ""},
    {"engine.model": None},
    {"engine.speculation": "fixed:17"},
    {"engine.speculation": True},
    {"engine.weights": "fp8"},
    {"engine.maxRunning": 0},
    {"engine.threads": 1.5},
    {"image.repository": "draftline:0.1.0"},
    {"resources.limits.memory": "12GB"},
    {"resources.limits.memory": "512m"},
    {"modelCache.size": 20},
    {"listen.grpc": 443},
    {"serviceMonitor.interval": "10m"},
    {"otlpEndpoint": "collector:4317"},
    {"prometheusRule.disabled": ["DraftlineDwon"]},
    {"networkPolicy.clients": [{"podselector": {}}]},
]
BAD_COMBINATIONS = [
    GPUS | {"engine.tensorParallel": 2},
    GPUS | {"engine.backend": "cpu"},
    {"engine.backend": "triton"},
    {"resources.limits.cpu": None},
    {"resources.limits.memory": None},
    {"lifecycle.drainSeconds": 120, "lifecycle.terminationGracePeriodSeconds": 130},
    {"rollout.maxSurge": "0%"},
    {"modelCache.existingClaim": "models"},
    {"diskCache.existingClaim": "blocks"},
    {"diskCache.kind": "persistent", "diskCache.accessMode": "ReadWriteOnce"},
    {"diskCache.kind": "emptyDir", "extraVolumeMounts": [{"name": "mine", "mountPath": "/disk-cache"}]},
    SHARED_DISK,
    NO_SURGE | {"replicaCount": 2} | SHARED_DISK,
    NO_SURGE | SCALING | SHARED_DISK,
    SCALING | {"autoscaling.minReplicas": 5},
    SCALING | {"engine.maxWaiting": 4},
    SCALING | {"autoscaling.runningRequests": 64},
    {"listen.health": 50051},
    {"listen.http": 9464},
    {"tls.clientCA.secretName": "callers"},
    MUTUAL_TLS | {"test.clientCertificate.secretName": ""},
    {"authTokens.secretName": "tokens", "test.token.secretName": ""},
    {"networkPolicy.enabled": True, "serviceMonitor.enabled": True, "networkPolicy.scrapers": []},
    {"prometheusRule.enabled": True},
    {"extraArgs": ["--drain-seconds=900"]},
    {"extraEnv": [{"name": "DRAFTLINE_TENSOR_PARALLEL", "value": "2"}]},
    {"resources.limits": {"amd.com/gpu": 1}},
    {"extraEnv": [{"name": "HF_HOME", "value": "/data"}]},
    {"extraVolumeMounts": [{"name": "mine", "mountPath": "/models"}]},
    {"podLabels": {"app.kubernetes.io/name": "mine"}},
]


def last_key(values):
    return list(values)[-1]


def pod_of(objects):
    return objects[f"Deployment/{NAME}"]["spec"]["template"]


def container_of(objects):
    return pod_of(objects)["spec"]["containers"][0]


def parsed_flags(objects):
    command, *flags = container_of(objects)["args"]
    assert command == "serve"
    parser = Parser()
    serve.add_flags(parser)
    parsed = parser.parse_args(flags)
    parser.resolve(parsed)
    return parsed


def selects(selector, thing):
    return selector.items() <= thing["metadata"]["labels"].items()


@pytest.mark.parametrize("values", BAD_VALUES, ids=last_key)
def test_the_schema_refuses_a_bad_value_by_name(values):
    # Helm's releases differ in how they write a path.
    with pytest.raises(Failed, match="(?s)schema.*" + last_key(values).replace(".", ".*")):
        render(values)


@pytest.mark.parametrize("values", BAD_COMBINATIONS, ids=last_key)
def test_a_bad_combination_is_refused_by_name(values):
    with pytest.raises(Failed, match="execution error.*" + re.escape(last_key(values))):
        render(values)


@pytest.mark.parametrize(
    "values",
    [
        SHARED_DISK | NO_SURGE,
        {"resources.limits": None, "engine.threads": 2, "engine.kvBlocks": 100},
        MUTUAL_TLS | {"authTokens.secretName": "tokens", "test.enabled": False},
        {"podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": None}},
    ],
    ids=last_key,
)
def test_the_remedies_that_are_offered_work(values):
    assert f"Deployment/{NAME}" in render(values)


def test_a_release_that_starts_with_a_digit_needs_another_name():
    with pytest.raises(Failed, match="fullnameOverride"):
        render({}, "7b")
    assert "Service/seven" in render({"fullnameOverride": "seven"}, "7b")


def test_the_server_reads_each_value_as_it_was_meant():
    engine = {
        "model": "/weights/my model",
        "servedModelName": "yes",
        "draftModel": "none",
        "speculation": "off",
        "weights": "int4",
        "draftWeights": "16bit",
        "backend": "cpu",
        "cpuIsa": "avx2",
        "deterministic": True,
        "tensorParallel": 2,
        "kvBlocks": 2_000_000,
        "kvCacheBits": 8,
        "recurrentStates": 96,
        "blockSize": 32,
        "maxRunning": 3,
        "maxWaiting": 0,
        "promptBudget": 100,
        "threads": 5,
        "draftTableSeconds": 0,
    }
    values = {
        "engine": engine,
        "listen.host": "::",
        "listen.http": 8000,
        "lifecycle.drainSeconds": 0,
        "logLevel": "debug",
    }
    parsed = parsed_flags(render(values | {"otlpEndpoint": "http://collector:4317"}))
    assert {key: getattr(parsed, re.sub("([A-Z])", r"_\1", key).lower()) for key in engine} == engine
    assert (parsed.listen, parsed.health_listen) == (("::", 50051), ("::", 50052))
    assert parsed.http_listen == ("::", 8000)
    assert (parsed.drain_seconds, parsed.log_level) == (0, "debug")
    assert parsed.otlp_endpoint == "http://collector:4317"


@pytest.mark.parametrize(
    ("values", "volume", "size"),
    [
        ({"kind": "emptyDir", "size": "2.5G"}, {"emptyDir": {"sizeLimit": "2.5G"}}, 2 * 10**9),
        ({"kind": "persistent"}, {"persistentVolumeClaim": {"claimName": f"{NAME}-disk-cache"}}, 16 * 2**30),
        (
            {"kind": "persistent", "existingClaim": "mine", "keepsPrefixes": False},
            {"persistentVolumeClaim": {"claimName": "mine"}},
            0,
        ),
    ],
)
def test_the_disk_cache_gets_a_volume_and_stays_within_it(values, volume, size):
    objects = render({"diskCache": values})
    parsed = parsed_flags(objects)
    assert parsed.cache_dir_size == size
    assert {"name": "disk-cache", "mountPath": parsed.cache_dir} in container_of(objects)["volumeMounts"]
    assert {"name": "disk-cache"} | volume in pod_of(objects)["spec"]["volumes"]
    assert (f"PersistentVolumeClaim/{NAME}-disk-cache" in objects) == (values == {"kind": "persistent"})


@pytest.mark.parametrize("values", [{}, {"diskCache": None}])
def test_no_prompt_reaches_a_disk_by_default_or_with_an_earlier_releases_values(values):
    assert parsed_flags(render(values)).cache_dir is None


def test_an_http_port_reaches_the_pod_both_services_and_the_network_policy():
    def mentions(values):
        objects = render(values | {"networkPolicy.enabled": True})
        return {
            name for name, each in objects.items() if re.search(r"\b8123\b|http-listen", json.dumps(each))
        }

    kinds = {f"{kind}/{NAME}" for kind in ("Deployment", "Service", "NetworkPolicy")}
    assert (mentions({}), mentions({"listen.http": 8123})) == (set(), kinds | {f"Service/{NAME}-headless"})


def test_a_bare_off_is_taken_as_meant():
    assert "--speculation=off" in container_of(render({"engine.speculation": False}))["args"]


def test_gpus_choose_the_image_the_backend_and_shared_memory():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    cpu, gpu = render({}), render(GPUS)
    assert container_of(cpu)["image"] == f"draftline:{version}-cpu"
    assert container_of(gpu)["image"] == f"draftline:{version}-cuda"
    assert {"--backend=triton", "--tensor-parallel=4"} <= set(container_of(gpu)["args"])
    assert {"name": "shm", "mountPath": "/dev/shm"} in container_of(gpu)["volumeMounts"]
    volumes = pod_of(gpu)["spec"]["volumes"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}} in volumes


def test_a_pod_is_killed_only_after_its_routes_are_gone_and_its_streams_have_drained():
    objects = render({"lifecycle.preStopSeconds": 35, "lifecycle.drainSeconds": 600})
    assert container_of(objects)["lifecycle"] == {"preStop": {"sleep": {"seconds": 35}}}
    assert "--drain-seconds=600" in container_of(objects)["args"]
    assert pod_of(objects)["spec"]["terminationGracePeriodSeconds"] > 35 + 600


def test_selectors_find_the_servers_and_nothing_else():
    values = {"serviceMonitor.enabled": True, "networkPolicy.enabled": True, "networkPolicy.clients": []}
    objects = render(values | {"networkPolicy.scrapers": [{"podSelector": {}}]})
    server, test, stranger = pod_of(objects), objects[f"Pod/{NAME}-test"], render({}, "code")
    services = [objects[f"Service/{NAME}"], objects[f"Service/{NAME}-headless"]]
    policy = objects[f"NetworkPolicy/{NAME}"]["spec"]
    pods = [server, test, stranger["Deployment/code-draftline"]["spec"]["template"]]

    for selector in (
        *(service["spec"]["selector"] for service in services),
        objects[f"PodDisruptionBudget/{NAME}"]["spec"]["selector"]["matchLabels"],
        policy["podSelector"]["matchLabels"],
    ):
        assert [pod for pod in pods if selects(selector, pod)] == [server]
    (caller,) = policy["ingress"][0]["from"]
    assert [pod for pod in pods if selects(caller["podSelector"]["matchLabels"], pod)] == [test]

    monitor = objects[f"ServiceMonitor/{NAME}"]["spec"]
    (scraped,) = (service for service in services if selects(monitor["selector"]["matchLabels"], service))
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in scraped["spec"]["ports"]]


def test_a_network_policy_with_no_peers_admits_none():
    objects = render({"networkPolicy.enabled": True, "networkPolicy.egress": []})
    policy = objects[f"NetworkPolicy/{NAME}"]["spec"]
    assert [rule["ports"] for rule in policy["ingress"]] == [[{"port": 50051}]]
    assert (policy["policyTypes"], policy.get("egress")) == (["Ingress", "Egress"], None)


def test_an_upgrade_leaves_the_number_of_replicas_to_the_autoscaler():
    objects = render(SCALING | {"engine.maxRunning": 10})
    metrics = [metric["pods"] for metric in objects[f"HorizontalPodAutoscaler/{NAME}"]["spec"]["metrics"]]
    assert "replicas" not in objects[f"Deployment/{NAME}"]["spec"]
    assert {metric["metric"]["name"]: metric["target"]["averageValue"] for metric in metrics} == {
        "draftline_requests_waiting": "4",
        "draftline_requests_running": "7.5",
    }


def test_the_dashboard_reaches_grafana_unchanged():
    data = render({"dashboard.enabled": True})[f"ConfigMap/{NAME}-dashboard"]["data"]
    assert json.loads(data["draftline.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
