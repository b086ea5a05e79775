"""Run as a script: a two-CPU Ray on loopback, which lasts until standard input closes.

It prints its address. Clients need `ENVIRONMENT` too.
"""

import os
import sys
from unittest import mock

ENVIRONMENT = {
    # Despite its name: on any system, Ray then takes 127.0.0.1 as its address, and does not
    # look for one by connecting a socket to a public host.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}

if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    import ray

    # Even with the dashboard and usage statistics off, the API server asks cloud metadata
    # addresses where it is. Tasks do not need it.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            logging_level="ERROR",
            _system_config={"enable_metrics_collection": False},
        )
    with cluster:
        print(cluster.address_info["gcs_address"], flush=True)
        sys.stdin.read()
