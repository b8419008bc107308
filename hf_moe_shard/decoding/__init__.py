"""`Session`, with its sampling, its caches and the compiled CPU step."""

from .. import adapters  # noqa: F401  (installs the hooks in PEFT)
from ..models.language_model import CausalLM
from .candidates import Candidates
from .generation import step_for
from .session import Reply, Session

CausalLM.step_for = staticmethod(step_for)

__all__ = ["Candidates", "Reply", "Session"]
