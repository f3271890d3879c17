"""A Ray for one job on this machine, which talks to nobody else.

`ray.init` has no options for most of this. In Ray 2.61 it finds its address by connecting a socket
towards 8.8.8.8, and listens on every interface with no password. It also starts the dashboard's
head when there is to be no dashboard, and that asks three clouds' metadata services where it is,
even with usage statistics off. Patching a name that Ray no longer has raises before Ray starts.
"""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from fastflow.common.extras import require

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system this keeps a node's address, and its servers, on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_AUTH_MODE": "token",  # other users of the machine share its loopback
}
# The raylet must have two agents, so it gets ones that only wait for their input to close. Port -1
# means that there is no such server. Of two values for one flag, the last holds.
NO_AGENTS = [
    "--dashboard_agent_command=sh -c cat",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    # This one installs packages for workers, and can outlive the job by a minute.
    "--runtime_env_agent_command=sh -c cat",
    "--runtime_env_agent_port=-1",
]


@contextmanager
def local_ray(cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    """By default it has all of the machine's cores and GPUs."""
    ray = require("ray", "ray")
    log = logging.getLogger(require("ray.data", "ray").__name__)
    from ray._private import node, ray_constants, services

    start = services.start_ray_process

    def start_without_agents(command: list[str], kind: str, *args: Any, **kwargs: Any) -> Any:
        flags = NO_AGENTS if kind == ray_constants.PROCESS_TYPE_RAYLET else []
        return start([*command, *flags], kind, *args, **kwargs)

    def read_environment() -> None:
        ray._raylet.Config.initialize("")
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()

    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        stack.callback(read_environment)
        for change in (
            patch.dict(os.environ, ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex()),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # Under `uv run` it would copy the whole working folder for the workers.
            patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            patch.object(node.Node, "start_api_server"),  # the dashboard's head
            patch.object(node.Node, "start_monitor"),  # the autoscaler, and its metrics server
            patch.object(services, "start_ray_process", start_without_agents),
        ):
            stack.enter_context(change)
        read_environment()
        stack.enter_context(
            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # finding one leads to the metadata service too
                include_dashboard=False,
                logging_level="warning",
                _skip_env_hook=True,
            )
        )
        yield
