"""What can be checked of the files in infra/ without their platforms."""

import shlex

import pytest
import typer
import yaml

from evalsweep.orchestrator.cli import app
from support.user import ROOT

INFRA = ROOT / "infra"


def test_cluster_file_meets_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((INFRA / "ray-cluster.yaml").read_text()))
    validate_config(config)
    assert config["max_workers"] == len(config["provider"]["worker_ips"])


def test_kuberay_job_is_a_command_of_ours():
    program, name, *words = shlex.split(yaml.safe_load((INFRA / "rayjob.yaml").read_text())["spec"]["entrypoint"])
    given = typer.main.get_command(app).commands[name].make_context(name, words).params
    assert (program, given["ray"]) == ("evalsweep", "auto")


@pytest.mark.parametrize("name", ["Dockerfile", "rayjob.yaml"])
def test_files_name_the_ray_that_is_tested(name):
    (pin,) = (line for line in (INFRA / "constraints.txt").read_text().splitlines() if line.startswith("ray=="))
    assert f'{pin.removeprefix("ray==")}"' in (INFRA / name).read_text()
