"""The cluster that the checks share."""

import os

import pytest

from tests.ray_cluster.isolation import MARK
from tests.ray_cluster.support import NODE
from tests.services.fixtures import minio  # noqa: F401

# A dead node is noticed within seconds, and a live one on a busy machine is still given time.
_SYSTEM = {
    "enable_metrics_collection": False,
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
}


@pytest.fixture(scope="session")
def cluster():
    if not os.environ.get(MARK):
        pytest.exit("Start Ray only under `python -m tests.ray_cluster.isolation`.", returncode=2)
    import ray
    from ray.cluster_utils import Cluster

    head = NODE | {"include_dashboard": False, "_system_config": _SYSTEM}
    nodes = Cluster(initialize_head=True, head_node_args=head)
    try:
        nodes.add_node(**NODE)
        ray.init(address=nodes.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
