"""A private Ray for the examples: on loopback, in a temporary folder, and gone afterwards."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

# Read when Ray is imported. Without it, Ray listens on the machine's outward address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray


@contextlib.contextmanager
def local_ray(cpus):
    """Yields the temporary folder."""
    # A short prefix: Ray's socket paths must fit in 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        # Even with usage statistics off, Ray asks the clouds' metadata services where it is
        # running, unless this file in the home folder tells it.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with mock.patch.dict(os.environ, HOME=folder, GLOO_SOCKET_IFNAME="lo"):
            try:
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=100 << 20,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=folder,
                )
                yield Path(folder)
            finally:
                ray.shutdown()
