"""The embedder and the reranker, loaded once in a process. Without them, keywords still work."""

import logging
from functools import cache
from typing import TYPE_CHECKING, Any

from tellwhy.errors import ModelError
from tellwhy.threads import Lock

if TYPE_CHECKING:
    from tellwhy.memory.embedder import Embedder
    from tellwhy.memory.encoders import Reranker

EMBEDDER = "ibm-granite/granite-embedding-107m-multilingual"
RERANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"

_loading = Lock()


def embedder(name: str | None) -> "Embedder | None":
    with _loading:
        return _load("HubEmbedder", name) if name else None


def reranker(name: str | None) -> "Reranker | None":
    with _loading:
        return _load("Reranker", name) if name else None


@cache
def _load(role: str, name: str) -> Any:
    """A model that the user has named must load. A default may be done without."""
    try:
        from tellwhy.memory import encoders

        return getattr(encoders, role)(name)
    except ImportError as error:
        problem = f"{error}. Install tellwhy with the extra [memory]."
    except (ModelError, OSError, ValueError, LookupError) as error:
        problem = str(error)
    if name not in (EMBEDDER, RERANKER):
        raise ModelError(f"Cannot load {name}: {problem}")
    without = "by keywords only" if role == "HubEmbedder" else "with no reranker"
    logging.getLogger("tellwhy").warning("Memories are searched %s: %s", without, problem)
    return None
