"""Removes credentials from text before it is stored, printed or sent to the model."""

import copy
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

REDACTED = "[redacted]"
_MIN_SECRET_LENGTH = 8
# A shorter secret must mix letters and digits, so that neither a number nor a word such as "false" is replaced.
_SHORT_SECRET = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{6,}")

_SECRET_VARIABLE = re.compile(
    r"TOKEN(?!IZ|S$|S_)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|API_?KEY|ACCESS_KEY|_(KEY|PASS|PWD|PAT|AUTH)$", re.IGNORECASE
)
_PUBLIC_VARIABLE = re.compile(r"_(PATH|FILE|DIR|URL|MODE)$|(^|_)(BOS|EOS|PAD)_TOKEN", re.IGNORECASE)
_SECRET_FIELD = (
    r"(?:api[_-]?key|access[_-]?key|private[_-]?key|subscription[_-]key|secret(?:[_-]?key)?|passw(?:or)?d|passphrase"
    r"|(?:access|auth|api|bearer|refresh|session|security|private|hf)[_-]?token)"
)
_SECRET_OPTION = re.compile(rf"(?:{_SECRET_FIELD}|^token|^bearer|authorization|cookie)$", re.IGNORECASE)
_QUERY_PARAMETER = r"[\w.-]{0,40}(?:key|token|secret|passw(?:or)?d|signature|credential)|sig|auth|code|pwd|jwt"
_SEPARATOR = r"""\\?["']?[ \t]{0,3}[:=][ \t]{0,3}b?\\?["']?"""
# Between a command's flag and its value, in a shell string or in the list that `CalledProcessError` prints.
_FLAG_SEPARATOR = r"""(?:\\?["'], \\?["']|[ =]\\?["']?)"""
_VALUE = r"""[^\s"'\\,;&)}\]]"""

# In each pattern, the group `secret` is the credential. Repetitions before it are bounded, so matching is linear.
_URL_PATTERNS = (
    re.compile(r"""://[^\s/:@"']{0,256}:(?P<secret>[^\s/"]{1,1024})@"""),
    re.compile(r"://(?P<secret>[\w-]{20,256})@"),
    re.compile(rf"""[?&](?:{_QUERY_PARAMETER})=(?P<secret>[^\s&#"'<>\\),]{{4,}})""", re.IGNORECASE),
)
_TOKEN_SHAPES = (
    r"(?:sk|pk|rk)[-_](?=[\w-]{0,64}[0-9A-Z])[\w-]{20,}",
    r"(?:hf|gh[pousr]|gsk|npm|r8)_[A-Za-z0-9]{20,}",
    r"(?:github_pat_|glpat-|xox[abeprs]-|xai-|nvapi-|wandb_v1_|pypi-AgE|AIza|ya29\.)[\w-]{20,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)",
)
_PATTERNS = (
    *_URL_PATTERNS,
    re.compile(rf"(?<![\w-])(?P<secret>{'|'.join(_TOKEN_SHAPES)})"),
    re.compile(
        rf"authorization{_SEPARATOR}(?:(?:bearer|basic|token|api-?key) )?(?P<secret>{_VALUE}{{8,}})", re.IGNORECASE
    ),
    re.compile(rf"""cookie{_SEPARATOR}(?P<secret>[\w.-]{{1,64}}=[^\n"'\\]+)""", re.IGNORECASE),
    re.compile(r"\b[Bb]earer (?=[\w.~+/-]{0,64}[\d_-])(?P<secret>[\w.~+/=-]{8,})"),
    re.compile(
        rf"--(?:[a-z-]{{0,20}}{_SECRET_FIELD}|token){_FLAG_SEPARATOR}(?P<secret>(?!-){_VALUE}{{6,}})", re.IGNORECASE
    ),
    re.compile(rf"(?<![\w-])(?:-u|--user|--auth){_FLAG_SEPARATOR}[\w.@-]{{1,64}}:(?P<secret>{_VALUE}{{6,}})"),
    # A value without quotes needs a digit or a symbol: "password: incorrect" is prose.
    re.compile(
        rf"""{_SECRET_FIELD}{_SEPARATOR}(?:(?<=["'=])|(?=[A-Za-z]{{0,64}}[\d_+/-]))(?P<secret>{_VALUE}{{6,}})""",
        re.IGNORECASE,
    ),
)


@dataclass
class ManifestSecrets:
    """The credentials that a manifest declares, which naming conventions alone would not identify."""

    variable_names: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)


manifest_secrets = ManifestSecrets()


def register_secrets(secrets: ManifestSecrets) -> None:
    """Add `secrets` to those that this process redacts."""
    manifest_secrets.variable_names |= secrets.variable_names
    manifest_secrets.values |= secrets.values


def find_manifest_secrets(manifest: Any) -> ManifestSecrets:
    """Return the credentials in `manifest`, a spec or a part of one as JSON data."""
    secrets = ManifestSecrets()

    def visit_field(key: str, value: Any) -> None:
        if isinstance(value, str):
            secrets.values.update(_find_url_secrets(value))
            if _SECRET_OPTION.search(key):
                secrets.values.add(value.removeprefix("Bearer ").removeprefix("Basic "))
        elif isinstance(value, list):
            for item in value:
                visit_field(key, item)
        elif isinstance(value, dict):
            if key == "token" and "env" in value:
                secrets.variable_names.add(str(value["env"]))
            elif key == "env" and "secretKeyRef" in str(value.get("valueFrom")):
                secrets.variable_names.add(str(value.get("name")))
            for item_key, item in value.items():
                visit_field(str(item_key), item)

    visit_field("", manifest)
    return secrets


def redact_secrets(text: str, *, known_only: bool = False) -> str:
    """Return `text` without credentials.

    The values of secret environment variables become `$NAME`, and those in the manifest `[redacted]`. Unless
    `known_only` is set, so does anything in the format of a credential: a URL's password or query token, the value of
    an authentication header or field, and the tokens of well-known services.
    """
    for secret, pattern, replacement in _known_secret_cache.get_rules():
        if secret in text:
            text = pattern.sub(replacement, text)
    for pattern in () if known_only else _PATTERNS:
        text = pattern.sub(_replace_secret_group, text)
    return text


def sanitize_text(text: str) -> str:
    """Return `text` without credentials and with control characters escaped, for a terminal, a log or a status."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in redact_secrets(text))


def redact_json(value: Any, key: str = "") -> Any:
    """Return the JSON data `value`, which is stored under `key`, with every string and key redacted."""
    if isinstance(value, str):
        return REDACTED if _SECRET_OPTION.search(key) and _is_distinctive(value) else redact_secrets(value)
    if isinstance(value, Mapping):
        return {_redact_key(name): redact_json(item, name) for name, item in value.items()}
    return [redact_json(item, key) for item in value] if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def _redact_key(key: str) -> str:
    """Redact a key. The result is cached, because a handler returns the same keys for every episode."""
    return redact_secrets(key)


def _replace_secret_group(match: re.Match[str]) -> str:
    if match["secret"].startswith(("$", "[")):  # already redacted
        return match[0]
    start, end = match.span("secret")
    return f"{match.string[match.start() : start]}{REDACTED}{match.string[end : match.end()]}"


def _find_url_secrets(text: str) -> Iterator[str]:
    for pattern in _URL_PATTERNS if "://" in text else ():
        for match in pattern.finditer(text):
            yield from (match["secret"], unquote(match["secret"]))


def _is_distinctive(secret: str) -> bool:
    """Return whether `secret` is unlikely to occur in ordinary text."""
    if secret.isdecimal():
        return len(secret) >= 2 * _MIN_SECRET_LENGTH
    return len(secret) >= _MIN_SECRET_LENGTH or bool(_SHORT_SECRET.fullmatch(secret))


class _ReplacementRule(NamedTuple):
    secret: str
    pattern: re.Pattern[str]
    replacement: str


class _KnownSecretCache:
    """Caches the rules for this process's own secrets until the environment or the manifest's secrets change."""

    def __init__(self) -> None:
        # Inputs and rules are one tuple, so that other threads never see a partial update.
        self._entry: tuple[object, list[_ReplacementRule]] = (None, [])

    def get_rules(self) -> list[_ReplacementRule]:
        environment = dict(os.environ)
        cached_inputs, rules = self._entry
        if cached_inputs != (environment, manifest_secrets):
            inputs = (environment, copy.deepcopy(manifest_secrets))
            rules = _compile_rules(*inputs)
            self._entry = (inputs, rules)
        return rules


_known_secret_cache = _KnownSecretCache()


def _compile_rules(environment: Mapping[str, str], secrets: ManifestSecrets) -> list[_ReplacementRule]:
    """Return a rule for each encoding of each known secret, longest first."""
    replacements = dict.fromkeys(secrets.values, REDACTED)
    for name, value in environment.items():
        replacements |= dict.fromkeys(_find_url_secrets(value), REDACTED)
        if name in secrets.variable_names or (_SECRET_VARIABLE.search(name) and not _PUBLIC_VARIABLE.search(name)):
            replacements[value.strip()] = f"${name}"
    rules = []
    for secret, replacement in replacements.items():
        if _is_distinctive(secret):
            raw = secret.encode(errors="surrogateescape")
            boundary = "" if len(secret) >= _MIN_SECRET_LENGTH else r"(?<![A-Za-z0-9]){}(?![A-Za-z0-9])"
            for encoded in {secret, quote(raw, safe=""), quote_plus(raw), repr(secret)[1:-1], json.dumps(secret)[1:-1]}:
                pattern = boundary.format(re.escape(encoded)) or re.escape(encoded)
                rules.append(_ReplacementRule(encoded, re.compile(pattern), replacement.replace("\\", r"\\")))
    return sorted(rules, key=lambda rule: -len(rule.secret))
