"""`Session`, with its sampling, its caches and the compiled CPU step."""

from .session import Reply, Session

__all__ = ["Reply", "Session"]
