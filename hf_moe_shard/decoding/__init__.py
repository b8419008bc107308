"""`Session`, `Candidates`, and the compiled CPU step behind them and behind `generate`."""

from .candidates import Candidates
from .generation import CompiledGenerate
from .session import Reply, Session
