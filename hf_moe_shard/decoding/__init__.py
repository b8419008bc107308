"""`Session`, with its sampling, its caches and the compiled CPU step."""

from .candidates import Candidates
from .session import Reply, Session

__all__ = ["Candidates", "Reply", "Session"]
