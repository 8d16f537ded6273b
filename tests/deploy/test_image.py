"""What can be known of the image without a container engine."""

import re

import pytest
import yaml

from support.chart import CHART
from support.commands import ROOT, run

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")


def instructions(name, text=DOCKERFILE):
    return re.findall(rf"^{name} (.*)$", text, re.MULTILINE)


def test_its_commands_pass_shellcheck():
    commands = [re.sub(r"^--mount=\S+", "", command) for command in instructions("RUN")]
    assert commands
    assert run("shellcheck", "--shell=sh", "-", stdin="\n".join(commands)) == ""


def test_the_builder_is_sent_just_what_is_copied():
    copied = {source for line in instructions("COPY") for source in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [source for source in copied if not (ROOT / source).exists()] == []


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_it_runs_as_the_user_that_the_chart_expects(target):
    stage = DOCKERFILE.split(f" AS {target}\n")[1].split("\nFROM ")[0]
    security = yaml.safe_load((CHART / "values.yaml").read_text())["podSecurityContext"]
    assert instructions("USER", stage) == [f"{security['runAsUser']}:{security['runAsGroup']}"]
