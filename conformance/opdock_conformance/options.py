"""The choices and defaults that the commands and the pytest plugin share. It imports little."""

from enum import StrEnum
from pathlib import Path

DEFAULT_TIMEOUT = 30
CASES_FOLDER = Path("opdock-cases")


class Profile(StrEnum):
    QUICK = "quick"
    STANDARD = "standard"
    DEEP = "deep"


class Layer(StrEnum):
    OPS = "ops"
    GRAPHS = "graphs"
    PROTOCOL = "protocol"
    LIMITS = "limits"
    CLAIMS = "claims"
    MODELS = "models"


class Language(StrEnum):
    PYTHON = "python"
    C = "c"
