"""Stock code pools every classifier by its last token, so a head trained otherwise is saved in a form it refuses."""

from typing import Any

MARK = "pooling, which needs hf_moe_shard"


def stock_loads(pooling: str | None) -> bool:
    return pooling in (None, "last")


def marked(fields: dict[str, Any], keys: tuple[str, ...], pooling: str | None) -> dict[str, Any]:
    """`keys` are fields whose values stock code looks up, and quotes in its error."""
    if stock_loads(pooling):
        return fields
    return fields | {key: f"{fields.get(key) or ''} with {pooling} {MARK}" for key in keys}


def unmarked(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {key: value.partition(" ")[0] or None for key, value in fields.items() if str(value).endswith(MARK)}
