"""Gathers the driver's settings for object storage, so that the workers of a joined cluster can use them too."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

_S3_KEYS = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}


def gather(scheme: str) -> dict[str, Any]:
    """Returns arguments for the scheme's filesystem, from this process's variables and files alone.

    A role or a single sign-on is left for each node to take up, since its keys would expire during a sweep.
    """
    from fsspec.config import conf

    if scheme == "s3":
        return _of_s3() | dict(conf.get("s3", {}))
    return _of_gcs() | dict(conf.get("gs", {})) | dict(conf.get("gcs", {}))


def _of_s3() -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    profile: dict[str, Any] = {}
    with contextlib.suppress(BotoCoreError):
        profile = Session().get_scoped_config()
    variables = {name.lower(): value for name, value in os.environ.items() if name.startswith("AWS_") and value}
    # The keys must all come from one place.
    keys = variables if "aws_access_key_id" in variables else {} if "role_arn" in profile else profile
    settings = {argument: keys.get(name) for argument, name in _S3_KEYS.items()}
    endpoint = variables.get("aws_endpoint_url_s3") or variables.get("aws_endpoint_url")
    settings["endpoint_url"] = endpoint or profile.get("endpoint_url")
    if region := variables.get("aws_default_region") or profile.get("region"):
        settings["client_kwargs"] = {"region_name": region}
    return {name: value for name, value in settings.items() if value}


def _of_gcs() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config" / "gcloud")
    file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or gcloud / "application_default_credentials.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (token := json.loads(Path(file).read_bytes()))["type"] in ("service_account", "authorized_user"):
            settings["token"] = token
    if (host := os.environ.get("STORAGE_EMULATOR_HOST", "")) not in ("", "default"):
        settings["endpoint_url"] = host if "://" in host else f"http://{host}"
    return settings
