"""`train --config`: a YAML file of flags."""

import json
from pathlib import Path
from typing import Any

MAX_YAML_BYTES = 1 << 20


def read_flags(path: Path) -> list[str]:
    """As flags, so that one parser gives both their types: YAML reads 1e-4 as text."""
    import yaml

    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise ValueError(f"{path} is larger than {MAX_YAML_BYTES >> 20} MB, too large for a config")
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(path.read_bytes())):
            raise ValueError(f"{path} uses a YAML alias; write the value out")
        # The base loader leaves every value as text, so that `no` and `010` stay what they look like.
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold `flag: value` lines")
    flags = []
    for name, value in settings.items():
        flag = f"--{name.strip().lower()}"
        if isinstance(value, list):
            flags += [flag, *map(str, value)]
        elif isinstance(value, dict):
            flags.append(f"{flag}={json.dumps(_typed(value))}")
        elif value not in ("", "null", "~"):
            flags.append(f"{flag}={value}")
        elif value and flag.replace("-", "_") == "__max_length":
            # For any other flag, null leaves the default. For this one it lifts the limit.
            flags.append(f"{flag}=none")
    return flags


def _typed(value: Any) -> Any:
    """Values inside a nested setting meet no parser, so they are typed here."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return value
