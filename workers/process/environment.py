"""Holds the settings for every process of ours."""

import gc

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}


def collect_garbage_rarely() -> None:
    """At Python's default thresholds, collection takes a sixth of the time of importing torch and transformers."""
    gc.set_threshold(100_000, 20, 100)
