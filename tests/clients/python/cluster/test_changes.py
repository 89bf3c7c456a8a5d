"""Planned changes to a cluster under load.

CORECAST_CLUSTER_ROUNDS sets the number of restarts, and a third of it is how often the cluster grows and shrinks. With
`pytest -s` the steps are shown as they go, with the longest waits.
"""

import pytest

from cluster.bystanders import Plain, Worker
from cluster.clients import expect_progress, load
from cluster.network import Loopback
from cluster.nodes import ROUNDS, Cluster, say

pytestmark = pytest.mark.timeout(120 + 30 * ROUNDS)


def test_a_rolling_restart_loses_nothing_and_the_other_nodes_clients_keep_their_connections(tmp_path):
    waits = []
    # With a short timeout, a busy machine would cause elections, which do close connections.
    with Cluster(tmp_path, Loopback(), timeout_seconds=1) as cluster:
        cluster.found()
        cluster.wait_until_whole(and_spread=True)
        with load(cluster) as clients:
            for number in range(ROUNDS):
                node = cluster.nodes[number % 3]
                first, second = cluster.others(node)
                with load(cluster, [Plain(cluster, first, second), Worker(cluster, second, first)]) as bystanders:
                    say(f"round {number + 1}: restarting {node}")
                    node.stop()
                    expect_progress(cluster, clients + bystanders)
                    node.start()
                    # The leads come back by themselves, and those moves must not be noticed either.
                    cluster.wait_until_whole(and_spread=True)
                    expect_progress(cluster, clients + bystanders)
                waits += [(it.longest_wait, type(it).__name__) for it in bystanders]
                say("  the longest waits: " + ", ".join(f"{name} {wait * 1000:.0f} ms" for wait, name in waits[-2:]))
    say(f"the longest wait of a client of another node was {max(waits)[0] * 1000:.0f} ms")


def test_nothing_is_lost_or_repeated_when_three_nodes_become_five_and_two_are_removed(tmp_path):
    with Cluster(tmp_path, Loopback(5), timeout_seconds=0.5) as cluster:
        cluster.found()
        with load(cluster) as clients:
            for _ in range(max(1, ROUNDS // 3)):
                for _ in range(2):
                    say(f"adding {cluster.spares[0]}")
                    cluster.add()
                cluster.wait_until_whole(and_spread=True)
                expect_progress(cluster, clients)
                # The oldest go, so the founder is among them.
                for node in cluster.nodes[:2]:
                    say(f"removing {node}")
                    cluster.remove(node)
                    expect_progress(cluster, clients)
        for node in cluster.nodes:
            node.stop()
