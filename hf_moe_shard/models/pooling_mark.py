"""Stock code pools a classifier at its last token that is not the pad token.

A head trained in any other way is saved in a form that it refuses.
"""

from typing import Any

MARK = "pooling, which needs hf_moe_shard"


def stock_loads(head: dict[str, Any]) -> bool:
    """`head` is a classifier's saved config, or an adapter's contract."""
    return head.get("pooling") in (None, "last") and not head.get("pools_pad_token")


def marked(fields: dict[str, Any], keys: tuple[str, ...], head: dict[str, Any]) -> dict[str, Any]:
    """`keys` are fields whose values stock code looks up, and quotes in its error."""
    if stock_loads(head):
        return fields
    pooling = "pad token" if head["pooling"] == "last" else head["pooling"]
    return fields | {key: f"{fields.get(key) or ''} with {pooling} {MARK}" for key in keys}


def unmarked(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {key: value.partition(" ")[0] or None for key, value in fields.items() if str(value).endswith(MARK)}
