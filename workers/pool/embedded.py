"""Sets up the environment in which a Ray head of our own talks to nothing but loopback."""

import secrets
import site
from pathlib import Path

from evalsweep.workers.process.environment import NO_TELEMETRY

# Despite its name, this makes Ray bind to loopback on Linux too, and not look for its address through a public one.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def head_environment(scratch: Path) -> dict[str, str]:
    """Returns the variables, which must be set before Ray is imported."""
    # Even with usage statistics off, a head queries cloud metadata addresses unless this file is in its home folder.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **NO_TELEMETRY,
        **LOOPBACK,
        "HOME": str(scratch),
        "RAY_TMPDIR": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        # Keeps other users of this machine out. Ray would otherwise keep its token in the home folder.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray would start an idle process for every core.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
