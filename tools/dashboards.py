"""Render the Grafana dashboards. `make generate` writes them into the chart."""

import json
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import StackingMode
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DataSourceRef, VariableRefresh

type Panel = Any
"""A panel builder of the Grafana SDK."""

_DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_JOB_LABELS = "namespace, grpojob"
_TRAIN_MATCHER = 'split="train"'
_UNFINISHED_MATCHER = 'stop_reason!~"eos|stop_string|done_tool"'
_FAILURE_MATCHER = 'outcome=~"error|timeout"'

# Descriptions of the panels that both dashboards have.
_PROGRESS_DESCRIPTION = "Finished steps as a fraction of trainer.steps."
_REWARD_DESCRIPTION = "Mean reward of the last step."
_UNFINISHED_DESCRIPTION = "Fraction of training episodes with a stop reason other than eos, stop_string or done_tool."
_IDLE_DESCRIPTION = "Time since a group of episodes or a phase last finished."
_THROUGHPUT_DESCRIPTION = "Sampled tokens of the last step, divided by the step's duration."
_TIMEOUTS_DESCRIPTION = "Expired timeouts per minute."


def render_job_dashboard() -> str:
    """Return the JSON model of the dashboard for one job."""
    rows = {
        "Overview": _build_overview_panels(),
        "Learning": _build_learning_panels(),
        "Failures": _build_failure_panels(),
        "Performance": _build_performance_panels(),
        "Trainer": _build_trainer_panels(),
    }
    return _render_dashboard("grpojob-job", "grpojob / Job", rows, is_multi_select=False)


def render_all_jobs_dashboard() -> str:
    """Return the JSON model of the dashboard for all jobs and the operator."""
    rows = {"Jobs": _build_per_job_panels(), "Operator": _build_operator_panels()}
    return _render_dashboard("grpojob-fleet", "grpojob / Fleet", rows, is_multi_select=True)


def _build_overview_panels() -> list[Panel]:
    return [
        _build_stat("Step", "The last finished step.", "none", _query_gauge("step")),
        _build_stat("Progress", _PROGRESS_DESCRIPTION, "percentunit", _query_progress()),
        _build_stat("Reward", _REWARD_DESCRIPTION, "none", _query_gauge("reward_mean", _TRAIN_MATCHER)),
        _build_stat("Unfinished episodes", _UNFINISHED_DESCRIPTION, "percentunit", _query_unfinished_fraction()),
        _build_stat("Idle time", _IDLE_DESCRIPTION, "s", _query_gauge("idle_seconds")),
        _build_stat(
            "Checkpoint age",
            "Time since the last checkpoint. A crash loses this much training.",
            "s",
            _query_gauge("checkpoint_age_seconds"),
        ),
    ]


def _build_learning_panels() -> list[Panel]:
    episode_rate = _query_rate("episodes_total", _TRAIN_MATCHER)
    stop_reason_rates = _query_rate("episodes_total", _TRAIN_MATCHER, by="stop_reason")
    return [
        _build_graph(
            "Reward",
            "Mean reward of training steps and evaluations.",
            "none",
            {"{{split}}": _query_gauge("reward_mean", by="split")},
        ),
        _build_graph(
            "Stop reasons",
            "Fraction of training episodes. Only eos, stop_string and done_tool are finished completions.",
            "percentunit",
            {"{{stop_reason}}": f"{stop_reason_rates} / scalar({episode_rate})"},
            is_stacked=True,
        ),
        _build_graph(
            "Zero-advantage groups",
            "Fraction of groups whose rewards are all equal, and which therefore have no policy gradient.",
            "percentunit",
            {"groups": _query_gauge("no_signal_ratio")},
        ),
        _build_graph(
            "Score by judger",
            "Mean score of each judger, before weighting.",
            "none",
            {"{{judger}}": _query_gauge("judger_score_mean", by="judger")},
        ),
        _build_graph(
            "Reward by stop reason",
            "Mean reward. A high reward for truncated or repetitive episodes reinforces that behavior.",
            "none",
            {"{{stop_reason}}": _query_gauge("stop_reason_reward_mean", by="stop_reason")},
        ),
        _build_graph(
            "Completion length",
            "Sampled tokens per training episode.",
            "short",
            {"p50": _query_quantile(0.5, "completion_length"), "p95": _query_quantile(0.95, "completion_length")},
        ),
    ]


def _build_failure_panels() -> list[Panel]:
    judger_failure_rate = _query_rate("judgements_total", _FAILURE_MATCHER, by="judger")
    judger_call_rate = _query_rate("judgements_total", by="judger")
    return [
        _build_graph(
            "Timeouts",
            _TIMEOUTS_DESCRIPTION,
            "opm",
            {"{{component}}": f"60 * {_query_rate('timeouts_total', by='component')}"},
        ),
        _build_graph(
            "Judger failures",
            "Fraction of each judger's calls that end in an error or a timeout.",
            "percentunit",
            {"{{judger}}": f"{judger_failure_rate} / {judger_call_rate}"},
        ),
        _build_graph(
            "Engines and restarts",
            "Healthy engine replicas, replicas replaced in this attempt, and restarts of the job.",
            "none",
            {
                "healthy engines": f"sum({_query_gauge('replica_up', by='replica')})",
                "replaced engines": _query_gauge("engine_replacements"),
                "job restarts": f"sum({_query_gauge('operator_restarts_total', by='cause')})",
            },
        ),
    ]


def _build_performance_panels() -> list[Panel]:
    saved_token_rate = _query_rate("saved_tokens_total")
    return [
        _build_graph(
            "Phase duration",
            "Duration of the latest run of each phase.",
            "s",
            {"{{phase}}": _query_gauge("phase_seconds", by="phase")},
        ),
        _build_graph(
            "Queues",
            "Queued and in-flight requests to the engines, the tools and the judgers.",
            "none",
            {"{{queue}}": _query_gauge("queue_depth", by="queue")},
            is_stacked=True,
        ),
        _build_graph(
            "Tool and judger latency",
            "The 95th percentile, including queueing.",
            "s",
            {
                "tools": _query_quantile(0.95, "tool_seconds"),
                "{{judger}}": _query_quantile(0.95, "judger_seconds", by="judger"),
            },
        ),
        _build_graph(
            "Tokens per second", _THROUGHPUT_DESCRIPTION, "short", {"tokens": _query_gauge("tokens_per_second")}
        ),
        _build_graph(
            "Prefix sharing",
            "Fraction of tokens that prefix sharing removes from the trainer's forward passes.",
            "percentunit",
            {"deduplicated": f"{saved_token_rate} / ({saved_token_rate} + {_query_rate('forward_tokens_total')})"},
        ),
        _build_graph(
            "Staleness and forks",
            "Age, in steps, of the weights that sampled the tokens; and history rewrites per episode.",
            "none",
            {
                "{{statistic}} staleness": _query_gauge("staleness", by="statistic"),
                "forks": f"{_query_rate('forks_total')} / {_query_rate('episodes_total')}",
            },
        ),
    ]


def _build_trainer_panels() -> list[Panel]:
    return [
        _build_graph(
            "Entropy and KL",
            "In nats per token. With an entropy near 0, the completions of a group are identical.",
            "none",
            {"entropy": _query_gauge("entropy"), "KL": _query_gauge("kl")},
        ),
        _build_graph(
            "Gradient",
            "Norm of the step's first update before clipping, and the fraction of tokens with a clipped ratio.",
            "none",
            {"norm": _query_gauge("grad_norm"), "clip fraction": _query_gauge("clip_ratio")},
        ),
        _build_graph(
            "Logprob mismatch",
            "Between the engine and the trainer, in nats. bfloat16 rounding causes a mean of a few hundredths.",
            "none",
            {"{{statistic}}": _query_gauge("logprob_mismatch", by="statistic")},
        ),
    ]


def _build_per_job_panels() -> list[Panel]:
    def build_graph(title: str, description: str, unit: str, query: str) -> Panel:
        return _build_graph(title, description, unit, {"{{namespace}}/{{grpojob}}": query})

    by = _JOB_LABELS
    return [
        build_graph("Progress", _PROGRESS_DESCRIPTION, "percentunit", _query_progress(by=by)),
        build_graph("Reward", _REWARD_DESCRIPTION, "none", _query_gauge("reward_mean", _TRAIN_MATCHER, by=by)),
        build_graph("Unfinished episodes", _UNFINISHED_DESCRIPTION, "percentunit", _query_unfinished_fraction(by=by)),
        build_graph("Tokens per second", _THROUGHPUT_DESCRIPTION, "short", _query_gauge("tokens_per_second", by=by)),
        build_graph("Timeouts", _TIMEOUTS_DESCRIPTION, "opm", f"60 * {_query_rate('timeouts_total', by=by)}"),
        build_graph("Idle time", _IDLE_DESCRIPTION, "s", _query_gauge("idle_seconds", by=by)),
    ]


def _build_operator_panels() -> list[Panel]:
    restart_counts = _query_gauge("operator_restarts_total", by=f"{_JOB_LABELS}, cause")
    duration_buckets = "sum by (le) (rate(grpojob_operator_reconcile_seconds_bucket[10m]))"
    return [
        _build_graph(
            "Jobs by phase",
            "Across all namespaces. Pending and Queued jobs are waiting for pods.",
            "none",
            {"{{phase}}": "max by (phase) (grpojob_operator_jobs)"},
            is_stacked=True,
        ),
        _build_graph(
            "Restarts",
            "Restarts of the jobs that currently exist, by cause.",
            "none",
            {"{{cause}}": f"sum by (cause) ({restart_counts})"},
        ),
        _build_graph(
            "Reconcile duration", "The 95th percentile.", "s", {"p95": f"histogram_quantile(0.95, {duration_buckets})"}
        ),
        _build_graph(
            "Reconcile errors",
            "Failed reconciles per minute. Each is retried with backoff.",
            "opm",
            {"errors": "60 * sum(rate(grpojob_operator_reconcile_errors_total[10m]))"},
        ),
    ]


def _build_selector(name: str, *matchers: str) -> str:
    """Return a PromQL selector of the series `name` of the jobs that the dashboard's variables select."""
    all_matchers = ['namespace=~"$namespace"', 'grpojob=~"$grpojob"', *matchers]
    return f"grpojob_{name}{{{', '.join(all_matchers)}}}"


def _query_gauge(name: str, *matchers: str, by: str = "") -> str:
    return f"max by ({by}) ({_build_selector(name, *matchers)})"


def _query_rate(name: str, *matchers: str, by: str = "") -> str:
    # The window is long, because groups of episodes finish in bursts.
    return f"sum by ({by}) (rate({_build_selector(name, *matchers)}[10m]))"


def _query_quantile(quantile: float, name: str, *, by: str = "") -> str:
    bucket_rates = _query_rate(f"{name}_bucket", by=f"le, {by}" if by else "le")
    return f"histogram_quantile({quantile}, {bucket_rates})"


def _query_progress(*, by: str = "") -> str:
    return f"{_query_gauge('step', by=by)} / {_query_gauge('planned_steps', by=by)}"


def _query_unfinished_fraction(*, by: str = "") -> str:
    unfinished_rate = _query_rate("episodes_total", _TRAIN_MATCHER, _UNFINISHED_MATCHER, by=by)
    return f"{unfinished_rate} / {_query_rate('episodes_total', _TRAIN_MATCHER, by=by)}"


def _build_stat(title: str, description: str, unit: str, query: str) -> Panel:
    return _configure_panel(stat.Panel().span(4).height(4), title, description, unit, {"": query})


def _build_graph(
    title: str, description: str, unit: str, queries_by_legend: dict[str, str], *, is_stacked: bool = False
) -> Panel:
    panel = timeseries.Panel().span(8).height(8).legend(common.VizLegendOptions().show_legend(True))
    if is_stacked:
        panel = panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(60)
    return _configure_panel(panel, title, description, unit, queries_by_legend)


def _configure_panel(panel: Panel, title: str, description: str, unit: str, queries_by_legend: dict[str, str]) -> Panel:
    for ref_id, (legend, query) in zip("ABCDEF", queries_by_legend.items(), strict=False):
        panel = panel.with_target(prometheus.Dataquery().expr(query).legend_format(legend).ref_id(ref_id))
    return panel.title(title).description(description).unit(unit).datasource(_DATA_SOURCE)


def _render_dashboard(uid: str, title: str, rows: dict[str, list[Panel]], *, is_multi_select: bool) -> str:
    builder = dashboard.Dashboard(title).uid(uid).tags(["grpojob"]).refresh("30s").time("now-6h", "now")
    builder.tooltip(DashboardCursorSync.CROSSHAIR)
    builder.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    for name, label, matchers in (("namespace", "Namespace", ""), ("grpojob", "Job", '{namespace=~"$namespace"}')):
        variable = dashboard.QueryVariable(name).label(label).datasource(_DATA_SOURCE)
        variable.multi(is_multi_select).include_all(is_multi_select).all_value(".+")
        variable.query(f"label_values(grpojob_planned_steps{matchers}, {name})")
        builder.with_variable(variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    for panel_id, panel in enumerate((panel for panels in rows.values() for panel in panels), 1):
        panel.id(panel_id)
    for row_title, panels in rows.items():
        builder.with_row(dashboard.Row(row_title))
        for panel in panels:
            builder.with_panel(panel)

    model = json.loads(JSONEncoder().encode(builder.build()))
    # The SDK adds the fields of an interval variable to every variable.
    for variable_model in model["templating"]["list"]:
        for name in ("auto", "auto_min", "auto_count"):
            del variable_model[name]
    return json.dumps(model, sort_keys=True, indent=1) + "\n"
