"""Tells the `OMP_NUM_THREADS` that a user has set from the one that Ray sets."""

import json
from collections.abc import Mapping

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""In this variable, Ray gives a submitted Ray job its runtime environment."""


def users_threads(env: Mapping[str, str]) -> int | None:
    """Returns the number of threads that the user of a driver with this environment asks for, if any."""
    if JOB_CONFIG in env:
        # A Ray job's command inherits the value that Ray gave to the actor which started it.
        env = (json.loads(env[JOB_CONFIG]).get("runtime_env") or {}).get("env_vars") or {}
    elif "RAY_RAYLET_PID" in env:
        # In a task or an actor, Ray sets it to the CPUs that were reserved for that one.
        return None
    elif (env.get("OMP_NUM_THREADS"), env.get("PYTHONWARNINGS")) == ("1", "ignore"):
        # `ray exec` and `ray attach` export this pair before every command.
        return None
    value = env.get("OMP_NUM_THREADS", "").strip()
    return int(value) if value.isdecimal() and int(value) else None
