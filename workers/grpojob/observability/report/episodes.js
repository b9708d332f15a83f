// The episode browser. Its filters are stored in the URL's fragment, so Back, reload and links restore them.
"use strict";
const MAX_LISTED_GROUPS = 50;
const form = findElement("form");

const roundNumber = (value) => +value.toPrecision(Math.min(Math.max(3, String(Math.trunc(Math.abs(value))).length), 21));
const formatNumber = (value) => (value === null || value === undefined ? "none" : String(roundNumber(value)));
const createBlock = (kind, label, body) => createElement("div", `message ${kind}`, createElement("b", "", label), body);

function formatContent(content) {
  if (Array.isArray(content)) return content.map((part) => part?.text ?? `[${part?.type}]`).join("");
  return typeof content === "string" ? content : JSON.stringify(content ?? undefined) ?? "";
}

function renderMessage(message) {
  const reasoning = message.reasoning_content ?? message.thinking;
  const text = formatContent(message.content);
  const calls = Array.isArray(message.tool_calls) ? message.tool_calls : [];
  return [
    ...(reasoning ? [createBlock("", "reasoning", reasoning)] : []),
    ...(text || !calls.length ? [createBlock("", [message.role, message.name].filter(Boolean).join(" "), text)] : []),
    ...calls.map((call) => createBlock("call", `call ${call?.function?.name}`, JSON.stringify(call?.function?.arguments) ?? "")),
  ];
}

function renderEpisode(episode) {
  const judgements = Object.entries(episode.judgers);
  const scores = judgements.map(([name, { outcome, score }]) => `${name} ${outcome === "ok" ? formatNumber(score) : outcome}`);
  const errors = [["error", episode.error], ...judgements.map(([name, { error }]) => [name, error])].filter(([, error]) => error);
  const statistics = [`advantage ${formatNumber(episode.advantage)}`, formatCount(episode.completion_tokens, "token"), ...scores];
  const isMatch = matchesFilters(episode);
  return createElement("div", isMatch ? "episode" : "episode unmatched",
    createElement("strong", "", `reward ${formatNumber(episode.reward)} · ${episode.stop_reason}`),
    createElement("div", "muted", [...(isMatch ? [] : ["not a match"]), ...statistics].join(" · ")),
    ...episode.messages.flatMap(renderMessage),
    ...(episode.response === episode.messages.at(-1)?.content ? [] : [createBlock("", "scored response", episode.response || "(empty)")]),
    ...errors.map(([label, error]) => createBlock("error", label, error)),
  );
}

// A reward matches a bound if its exact or its displayed value does.
function matchesFilters({ reward, stop_reason: stopReason }) {
  const { reason, min, max } = form.elements;
  const values = reward === null ? [] : [reward, roundNumber(reward)];
  const isInRange = (value) => (min.value === "" || value >= +min.value) && (max.value === "" || value <= +max.value);
  return ["", stopReason].includes(reason.value) && ((min.value === "" && max.value === "") || values.some(isInRange));
}

function renderGroup(group, index) {
  const matches = group.episodes.filter(matchesFilters);
  const nonMatches = group.episodes.filter((episode) => !matchesFilters(episode));
  const title = [
    `Step ${group.step}, row ${group.group}`,
    ...(nonMatches.length ? [`${matches.length} of ${group.episodes.length} match`] : []),
    `rewards ${matches.map((episode) => formatNumber(episode.reward)).join(", ")}`,
    formatContent(group.prompt.at(-1)?.content),
  ];
  const note = group.episodes.length < group.episode_count
    ? `${group.episodes.length} of this group's ${group.episode_count} episodes; the rest are in the step's rollout file.`
    : `${formatCount(group.episode_count, "episode")}${nonMatches.length ? ", matches first" : ""}.`;
  const details = createElement("details", "", createElement("summary", "", title.join(" · ")));
  const renderBody = () => details.append(
    ...group.prompt.flatMap(renderMessage),
    createElement("div", "muted group-size", note),
    createElement("div", "side-by-side", ...[...matches, ...nonMatches].map(renderEpisode)),
  );
  details.addEventListener("toggle", renderBody, { once: true });
  return Object.assign(details, { open: index === 0 });
}

function renderGroups() {
  const step = form.elements.step.value;
  const groups = data.groups.filter((group) => ["", String(group.step)].includes(step) && group.episodes.some(matchesFilters));
  const matchCount = groups.flatMap((group) => group.episodes).filter(matchesFilters).length;
  const suffix = groups.length > MAX_LISTED_GROUPS ? `; the first ${MAX_LISTED_GROUPS} groups are listed` : "";
  findElement("#count").textContent = `${formatCount(matchCount, "episode")} in ${formatCount(groups.length, "group")}${suffix}`;
  findElement("#groups").replaceChildren(...groups.slice(0, MAX_LISTED_GROUPS).map(renderGroup));
}

function saveFilters() {
  history.replaceState(null, "", `#${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
  renderGroups();
}

function loadFilters() {
  const filters = new URLSearchParams(location.hash.slice(1));
  for (const control of form.elements) control.value = filters.get(control.name) ?? "";
  renderGroups();
}

const sampledEpisodes = data.groups.flatMap((group) => group.episodes);
findElement("#size").textContent =
  `${formatCount(data.episodes, "episode")}, of which ${sampledEpisodes.length.toLocaleString("en")} are in this file.`;
const filterOptions = { step: data.groups.map((group) => group.step), reason: sampledEpisodes.map((episode) => episode.stop_reason) };
for (const [name, values] of Object.entries(filterOptions)) {
  form.elements[name].append(...[...new Set(values)].map((value) => new Option(value)));
}
form.addEventListener("input", saveFilters);
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", loadFilters);
loadFilters();
