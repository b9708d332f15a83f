"""The chart's alerts and dashboards, checked with promtool and with Grafana's schema."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

from tests.e2e.sandbox.layout import TOOLS_DIRECTORY
from tests.utils import tiny_models

DURATION_MINUTES = 240


def build_constant_series(value):
    return f"{value}+0x{DURATION_MINUTES}"


def build_linear_series(per_minute):
    return f"0+{per_minute}x{DURATION_MINUTES}"


def build_episode_series(reason, percent):
    name = 'episodes_total{{split="train",stop_reason="{}"}}'
    return {name.format(reason): build_linear_series(percent), name.format("eos"): build_linear_series(100 - percent)}


# For each alert: a function from a level to its input series, a normal level, a firing level, and its extra labels.
ALERT_CASES = {
    "Stalled": (lambda level: {"idle_seconds{}": build_constant_series(level)}, 600, 2000, {}),
    "TimeoutsRising": (
        lambda level: (
            build_episode_series("length", 0) | {'timeouts_total{component="tool"}': build_linear_series(level)}
        ),
        2,
        9,
        {"component": "tool"},
    ),
    "RepetitionRising": (lambda level: build_episode_series("repetition", level), 2, 9, {}),
    "TruncationRising": (lambda level: build_episode_series("context_length", level), 20, 31, {}),
    "JudgerFailing": (
        lambda level: {
            f'judgements_total{{judger="j",outcome="{outcome}"}}': build_linear_series(rate)
            for outcome, rate in (("ok", 100), ("timeout", level))
        },
        1,
        9,
        {"judger": "j"},
    ),
    "NoLearningSignal": (lambda level: {"no_signal_ratio{}": build_constant_series(level)}, 0.6, 1, {}),
    "RewardCollapsed": (lambda level: {'reward_mean{split="train"}': f"0.8+0x120 {level}+0x120"}, 0.6, 0.1, {}),
    "SamplerAndTrainerDisagree": (
        lambda level: {'logprob_mismatch{statistic="mean"}': build_constant_series(level)},
        0.01,
        0.2,
        {},
    ),
    "RestartLoop": (lambda level: {'operator_restarts_total{cause="Crashed"}': f"0+0x200 {level}+0x40"}, 2, 3, {}),
    "CheckpointTooOld": (lambda level: {"checkpoint_age_seconds{}": build_constant_series(level)}, 1800, 12000, {}),
}


@pytest.fixture(scope="module")
def rendered_objects():
    chart_values = ",".join(f"monitoring.{name}=true" for name in ("podMonitor", "alerts", "dashboards"))
    command = [
        "helm",
        "template",
        tiny_models.REPOSITORY_ROOT / "charts/grpojob",
        "--show-only=templates/monitoring.yaml",
    ]
    text = subprocess.check_output([*command, f"--set={chart_values},monitoring.runbookUrl=https://wiki.example/rb"])
    return list(filter(None, YAML(typ="safe").load_all(text)))


def filter_by_kind(rendered_objects, kind):
    return [body for body in rendered_objects if body["kind"] == kind]


@pytest.mark.parametrize("name", ALERT_CASES)
def test_alert_fires_only_past_its_threshold(rendered_objects, tmp_path, name):
    ((rules,),) = [body["spec"]["groups"] for body in filter_by_kind(rendered_objects, "PrometheusRule")]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [rules]}))
    build_series, normal_level, firing_level, alert_labels = ALERT_CASES[name]
    labels = {
        "alertname": f"GRPOJob{name}",
        "alertstate": "firing",
        "severity": "warning",
        "namespace": "n",
        "grpojob": "g",
    }
    firing = "ALERTS{" + ",".join(f'{key}="{value}"' for key, value in (labels | alert_labels).items()) + "}"
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": "grpojob_" + selector.replace("{", '{namespace="n",grpojob="g",'), "values": values}
                for selector, values in build_series(level).items()
            ],
            "promql_expr_test": [{"expr": 'ALERTS{alertstate="firing"}', "eval_time": "230m", "exp_samples": expected}],
        }
        for level, expected in ((normal_level, []), (firing_level, [{"labels": firing, "value": 1}]))
    ]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], check=True)


def test_every_alert_is_tested_and_has_its_runbook_entry(rendered_objects):
    rules = filter_by_kind(rendered_objects, "PrometheusRule")[0]["spec"]["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules] == [f"GRPOJob{name}" for name in ALERT_CASES]
    for rule in rules:
        assert rule["annotations"]["runbook_url"] == f"https://wiki.example/rb#{rule['alert'].lower()}"
        assert f"\n## {rule['alert']}\n" in (tiny_models.REPOSITORY_ROOT / "docs/runbook.md").read_text()
    pod_monitors = filter_by_kind(rendered_objects, "PodMonitor")
    assert [monitor["spec"]["namespaceSelector"]["any"] for monitor in pod_monitors] == [True, False]


def test_dashboards_match_grafanas_schema(rendered_objects, tmp_path):
    dashboards = [text for body in filter_by_kind(rendered_objects, "ConfigMap") for text in body["data"].values()]
    (tmp_path / "node_modules").symlink_to(TOOLS_DIRECTORY / "grafana/node_modules")

    def get_type_errors(texts):
        source = (
            f"import type {{Dashboard}} from '@grafana/schema'; export const all: Dashboard[] = [{','.join(texts)}]"
        )
        (tmp_path / "dashboards.ts").write_text(source)
        flags = [
            "--noEmit",
            "--skipLibCheck",
            "--target",
            "es2020",
            "--module",
            "esnext",
            "--moduleResolution",
            "bundler",
        ]
        tsc = [tmp_path / "node_modules/.bin/tsc", *flags, "dashboards.ts"]
        return subprocess.run(tsc, cwd=tmp_path, capture_output=True, text=True).stdout

    assert len(dashboards) == 2 and get_type_errors(dashboards) == ""
    assert "not assignable" in get_type_errors([json.dumps(json.loads(dashboards[0]) | {"title": 5})])
    panels = [panel for text in dashboards for panel in json.loads(text)["panels"] if panel["type"] != "row"]
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in panels)
