"""Names the folder of links from which an engine loads a checkpoint."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from evalsweep.workers.checkpoint.files import Digest


def links_folder(scratch: Path, digests: Mapping[str, Digest]) -> Path:
    """Returns a new folder whose name is the same for every checkpoint of one architecture.

    vLLM keys its compiled graphs by that name, and transformers its copies of a model's own code.
    """
    shaping = sorted(
        digest.sha256
        for name, digest in digests.items()
        if name in ("config.json", "params.json") or name.endswith(".py")
    )
    folder = Path(tempfile.mkdtemp(dir=scratch), f"model_{hashlib.sha256(str(shaping).encode()).hexdigest()[:12]}")
    folder.mkdir()
    return folder
