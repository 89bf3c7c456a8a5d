"""Each round brings one fault upon three nodes under load, after which every client must get further.

CORECAST_CLUSTER_ROUNDS sets the number of rounds, and CORECAST_CLUSTER_SEED repeats a run's choices, though not its
timing. With `pytest -s` the rounds are shown as they go.
"""

import os
import random
import signal
import time

import pytest

from cluster.clients import answers_to_newcomers, expect_progress, load
from cluster.network import Loopback, Namespaces
from cluster.nodes import ROUNDS, TIMEOUT_SECONDS, Cluster, say

SEED = int(os.environ.get("CORECAST_CLUSTER_SEED", random.randrange(2**32)))

pytestmark = pytest.mark.timeout(120 + 30 * ROUNDS)


class Chaos:
    def __init__(self, cluster, clients, random):
        self.cluster, self.clients, self.random = cluster, clients, random

    def expect_progress(self):
        expect_progress(self.cluster, self.clients)

    def linger(self):
        """The shortest times end before an election, and the longest after a lease."""
        time.sleep(self.random.uniform(1, 7) * TIMEOUT_SECONDS)

    def kill(self, node):
        node.kill()
        self.expect_progress()
        node.start()

    def kill_and_restart_at_once(self, node):
        node.kill()
        node.start()
        self.expect_progress()

    def pause(self, node):
        node.signal(signal.SIGSTOP)
        self.linger()
        node.signal(signal.SIGCONT)
        self.expect_progress()

    def wipe(self, node):
        # A wiped node has no vote until it is filled again, so a second fault meanwhile would rightly stop the cluster.
        self.cluster.wait_until_whole()
        node.kill()
        node.wipe()
        if self.random.random() < 0.5:
            self.expect_progress()
        node.start()
        self.cluster.wait_until_whole()
        self.expect_progress()

    def isolate(self, node):
        def why_not():
            answers = answers_to_newcomers(self.cluster, node)
            return any("unavailable" not in it for it in answers.values()) and f"{node} is alone, and says {answers}"

        others = self.cluster.others(node)
        with self.cluster.network.cut([pair for it in others for pair in [(node, it), (it, node)]]):
            self.linger()
            self.cluster.wait(why_not, pause=0.1)
            self.expect_progress()
            assert node.health()[0] != 200, f"{node} is alone, and serves again"

    def cut_a_pair(self, node):
        other = self.random.choice(self.cluster.others(node))
        self._cut([(node, other), (other, node)])

    def cut_one_way(self, node):
        others = self.random.sample(self.cluster.others(node), self.random.choice([1, 2]))
        is_outward = self.random.random() < 0.5
        self._cut([(node, it) if is_outward else (it, node) for it in others])

    def _cut(self, directions):
        """No node relays for another, so a client whose node cannot reach an owner may wait until the cut ends."""
        say("  dropping " + ", ".join(f"{sender} to {receiver}" for sender, receiver in directions))
        with self.cluster.network.cut(directions):
            self.linger()
        self.expect_progress()


PROCESS_FAULTS = [Chaos.kill, Chaos.pause, Chaos.wipe, Chaos.kill_and_restart_at_once, Chaos.kill]
PARTITIONS = [Chaos.isolate, Chaos.cut_a_pair, Chaos.cut_one_way]


def run(directory, network, faults):
    say(f"CORECAST_CLUSTER_SEED={SEED}, in {directory}")
    choices = random.Random(SEED)
    with Cluster(directory, network) as cluster:
        cluster.found()
        with load(cluster) as clients:
            chaos = Chaos(cluster, clients, choices)
            for number in range(ROUNDS):
                # The first three rounds are fixed, so that a short run has three faults of the catalog's leader.
                fault = faults[number] if number < 3 else choices.choice(faults)
                node = cluster.wait_until_whole()[0] if number < 3 else choices.choice(cluster.nodes)
                say(f"round {number + 1}: {fault.__name__} {node}")
                fault(chaos, node)
            cluster.wait_until_whole()
        for node in cluster.nodes:
            node.stop()


def test_nothing_acknowledged_is_lost_when_nodes_are_killed_paused_and_wiped(tmp_path):
    run(tmp_path, Loopback(), PROCESS_FAULTS)


def test_nothing_acknowledged_is_lost_when_the_network_is_partitioned_too(tmp_path):
    if why := Namespaces.why_impossible():
        pytest.skip(why)
    with Namespaces() as network:
        run(tmp_path, network, 2 * PARTITIONS + PROCESS_FAULTS)
