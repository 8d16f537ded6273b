"""The Helm chart, rendered without a cluster."""

import json
import os
import tempfile

import yaml

from support.commands import ROOT, run

CHART = ROOT / "helm" / "draftline"
EXAMPLES = {file.stem: file for file in sorted(CHART.glob("examples/*.yaml"))}


def helm_environment(home):
    """Nothing in it can lead to a cluster of the developer's."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "KUBECONFIG": f"{home}/kubeconfig"}


def render(values, release="chat"):
    """The objects by kind and name, as in `Service/chat-draftline`. A value's key may be dotted."""
    command = ["helm", "template", release, CHART, "--namespace=llm", "--kube-version=1.30.0", "--values=-"]
    with tempfile.TemporaryDirectory() as home:
        return by_name(run(*command, stdin=json.dumps(nested(values)), env=helm_environment(home)))


def by_name(manifest):
    objects = filter(None, yaml.load_all(manifest, yaml.CSafeLoader))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


def nested(values):
    tree = {}
    for path, value in values.items():
        *parents, leaf = path.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree
