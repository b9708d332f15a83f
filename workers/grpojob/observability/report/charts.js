// Draws the per-step charts and the wall time chart with Plotly.
"use strict";
const MAX_SHORT_RUN_STEPS = 40;
const STOP_REASON_COLORS = {
  eos: "#4c9f70", stop_string: "#8fc9a5", done_tool: "#2d7d9a", length: "#e0a100", context_length: "#b97a00",
  repetition: "#d1495b", text_only: "#9b6bcc", max_turns: "#6b4c9a", max_time: "#c77dbb",
  timeout: "#7a2e2e", aborted: "#8d99a6", error: "#222",
};
// A line or an area needs two points, so short runs get markers and bars.
const isShortRun = data.steps.length <= MAX_SHORT_RUN_STEPS;

const listKeys = (field) => [...new Set(data.steps.flatMap((step) => Object.keys(step[field])))];
const createTrace = (name, points, getValue, options) => ({ name, x: points.map((point) => point.step), y: points.map(getValue), ...options });
const createLine = (name, getValue, options) =>
  createTrace(name, data.steps, getValue, { mode: isShortRun ? "lines+markers" : "lines", ...options });

function createStackedTraces(field, colors = {}, options = {}) {
  return listKeys(field).map((key) => createTrace(key, data.steps, (step) => step[field][key] ?? 0,
    isShortRun ? { type: "bar", marker: { color: colors[key] } } : { stackgroup: "all", mode: "none", fillcolor: colors[key], ...options },
  ));
}

function createRewardTraces() {
  const judgers = listKeys("scores").length > 1 ? listKeys("scores") : [];
  const getReward = (point) => point.reward_mean;
  const reliable = data.evaluations.filter((point) => point.reliable);
  const unreliable = data.evaluations.filter((point) => !point.reliable);
  return [
    createLine("training", getReward),
    createTrace("evaluation", reliable, getReward, { mode: "lines+markers" }),
    createTrace("evaluation, with failures", unreliable, getReward, { mode: "markers", marker: { symbol: "x", color: "#c0392b" } }),
    ...judgers.map((name) => createLine(name, (step) => step.scores[name], { line: { dash: "dot", width: 1 } })),
  ].filter((trace) => trace.x.length);
}

function createWallTimeChart() {
  const seconds = Object.values(data.wall_time);
  const totalSeconds = seconds.reduce((sum, value) => sum + value, 0);
  const text = seconds.map((value) => `${Math.round((100 * value) / totalSeconds)}%`);
  return {
    title: `Wall time by phase: ${formatNumber(totalSeconds)} s`,
    traces: [{ type: "bar", orientation: "h", name: "seconds", x: seconds, y: Object.keys(data.wall_time), text, cliponaxis: false }],
    xaxis: { title: { text: "seconds of wall time" } },
    yaxis: { title: { text: "phase", standoff: 8 }, autorange: "reversed", dtick: 1 },
    hovermode: "y",
  };
}

function createStepCharts() {
  const createAxis = (text, options) => ({ title: { text, standoff: 6 }, automargin: true, ...options });
  const lastStep = data.steps.at(-1).step;
  const integerTicks = lastStep <= 10 ? { dtick: 1, range: [-0.5, lastStep + 0.6] } : {};
  const xaxis = createAxis("step", { zeroline: false, ...integerTicks });
  return [
    { title: "Reward", traces: createRewardTraces(), yaxis: createAxis("mean reward") },
    {
      title: "Stop reasons",
      traces: createStackedTraces("stop_reasons", STOP_REASON_COLORS, { groupnorm: "percent" }),
      yaxis: createAxis("share of episodes", { ticksuffix: "%" }),
      barnorm: "percent",
      showlegend: true,
    },
    {
      title: "Groups with zero advantage",
      traces: [createLine("share", (step) => step.no_signal_fraction, { cliponaxis: false })],
      yaxis: createAxis("share of groups", { tickformat: ".0%", range: [0, 1.02] }),
    },
    {
      title: "Episode length",
      traces: [createLine("mean", (step) => step.length)],
      yaxis: createAxis("sampled tokens", { rangemode: "tozero" }),
    },
    {
      title: "Entropy and gradient norm",
      traces: [createLine("entropy", (step) => step.entropy), createLine("gradient norm", (step) => step.grad_norm, { yaxis: "y2" })],
      yaxis: createAxis("entropy, nats per token"),
      yaxis2: createAxis("gradient norm", { overlaying: "y", side: "right", showgrid: false, tickmode: "auto" }),
    },
    { title: "Time per step", traces: createStackedTraces("phase_seconds"), yaxis: createAxis("seconds") },
  ].map((chart) => ({ ...chart, xaxis }));
}

function drawChart(container, { title, traces, yaxis, ...layout }) {
  const defaults = {
    title: { text: title, x: 0.02, y: 0.97, font: { size: 15 } },
    font: { size: 11 },
    margin: { l: 48, r: 24, t: 32, b: 40 },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
    yaxis: { automargin: true, ...yaxis },
    barmode: "stack",
    hovermode: "x unified",
    dragmode: navigator.maxTouchPoints ? false : "zoom", // a swipe must scroll the page
  };
  Plotly.newPlot(container, traces, { ...defaults, ...layout }, { displayModeBar: false, responsive: true });
}

const charts = [
  ...(data.steps.length ? createStepCharts() : []),
  ...(Object.keys(data.wall_time).length ? [createWallTimeChart()] : []),
];
// All containers exist before the first chart is drawn, so that the grid has its final size.
const containers = charts.map(() => findElement("#charts").appendChild(createElement("div", "")));
charts.forEach((chart, index) => drawChart(containers[index], chart));
