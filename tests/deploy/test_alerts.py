import json
import re
import shutil
from pathlib import Path

import yaml

from support.chart import CHART, render
from support.commands import ROOT, run

CASES = Path(__file__).with_name("alert_cases.yaml")
MONITORED = {"serviceMonitor.enabled": True, "prometheusRule.enabled": True}
RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
ALERTS = {rule["alert"] for rule in RULES}


def rendered_rules(values):
    return render(MONITORED | values)["PrometheusRule/chat-draftline"]["spec"]


def test_each_alert_fires_when_it_should_and_not_before(tmp_path):
    rules = rendered_rules({"lifecycle.loadSeconds": 600, "lifecycle.stuckSeconds": 60, "replicaCount": 2})
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))
    assert "SUCCESS" in run("promtool", "test", "rules", shutil.copy(CASES, tmp_path))

    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    seen = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert seen == {(alert, fires) for alert in ALERTS for fires in (False, True)}


def test_prometheus_takes_the_rules_without_the_chart():
    assert f"{len(ALERTS)} rules found" in run("promtool", "check", "rules", CHART / "files/alerts.yaml")


def test_each_alert_links_to_a_remedy():
    headings = re.findall(r"^### (Draftline\w+)$", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    assert {rule["alert"]: rule["annotations"]["runbook"] for rule in RULES} == {
        heading: f"docs/operations.md#{heading.lower()}" for heading in headings
    }


def test_alerts_can_be_left_out_and_labelled():
    values = {
        "prometheusRule.disabled": sorted(ALERTS - {"DraftlineDown"}),
        "prometheusRule.alertLabels": {"team": "search"},
    }
    (rule,) = rendered_rules(values)["groups"][0]["rules"]
    assert (rule["alert"], rule["labels"]) == ("DraftlineDown", {"severity": "critical", "team": "search"})
