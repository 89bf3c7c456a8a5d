"""A cluster of real nodes, whose logs go to files beside their data directories."""

import datetime
import http.client
import json
import os
import shutil
import subprocess
import time

from servers import BINARY

ROUNDS = int(os.environ.get("CORECAST_CLUSTER_ROUNDS", 3))
TIMEOUT_SECONDS = 0.25
# This only tells a hang from a slow machine.
PATIENCE_SECONDS = 25
# The files are small so that even a short run frees segments and seals a stream's files.
SETTINGS = """
    shards = 2
    [cluster]
    timeout = "{milliseconds:.0f}ms"
    partitions = 3
    [storage]
    segment = "256 KiB"
    stream_file = "64 KiB"
"""


def say(text):
    """The time is written as in the nodes' logs, so that the two can be read side by side."""
    print(f"{datetime.datetime.now(datetime.UTC):%H:%M:%S.%f} {text}", flush=True)


def print_end(path, count):
    print(f"---- the end of {path}", *path.read_text(errors="replace").splitlines()[-count:], sep="\n")


class Node:
    def __init__(self, directory, network, host):
        self.host, self.ports = host, network.ports
        self.data_dir, self.log = directory / host, directory / f"{host}.log"
        self._local_host, self._prefix = network.inside(host)
        self._child, self.peers = None, []
        self._command = [BINARY, "serve", "--config", directory / "corecast.toml", "--data-dir", self.data_dir]
        self._command += ["--cluster", self.address("cluster"), "--cluster-key-file", directory / "key"]
        for name, flag in (("native", "--listen"), ("nats", "--nats"), ("amqp", "--amqp"), ("http", "--http")):
            self._command += [flag, f"{network.listen_host(host)}:{self.ports[name]}"]

    def __str__(self):
        return self.host

    def address(self, name):
        return f"{self.host}:{self.ports[name]}"

    def start(self):
        command = [*self._prefix, *self._command, "--peers", ",".join(it.address("cluster") for it in self.peers)]
        with self.log.open("a") as log:
            print("---- started", file=log, flush=True)
            self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def signal(self, number):
        self._child.send_signal(number)

    def kill(self):
        self.check()
        self.discard()

    def discard(self):
        if self._child:
            self._child.kill()
            self._child.wait()
            self._child = None

    def wipe(self):
        shutil.rmtree(self.data_dir)

    def stop(self):
        self.check()
        self._child.terminate()
        status = self._child.wait(PATIENCE_SECONDS)
        self._child = None
        assert status == 0, f"{self} ended with {status} when it was asked to stop"
        assert "panicked" not in self.log.read_text(errors="replace"), f"{self} panicked"

    def check(self):
        status = self._child.poll() if self._child else None
        assert status is None, f"{self} exited by itself with {status}"

    def health(self):
        """Gives the status and the text of /healthz, or no status if there is no answer."""
        connection = http.client.HTTPConnection(self.address("http"), timeout=1)
        try:
            connection.request("GET", "/healthz")
            response = connection.getresponse()
            return response.status, response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return None, str(error)
        finally:
            connection.close()

    def run(self, *words):
        """Runs `corecast cluster` against it."""
        command = [BINARY, "cluster", *words, "--http", f"http://{self._local_host}:{self.ports['http']}"]
        return subprocess.run(self._prefix + command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


class Cluster:
    """Three of the network's hosts found it, and the others are `spares`.

    Whenever it waits, it fails as soon as a node or anything else in `watched` does.
    """

    def __init__(self, directory, network, timeout_seconds=TIMEOUT_SECONDS):
        self.directory, self.network = directory, network
        everyone = [Node(directory, network, host) for host in network.hosts]
        self.nodes, self.spares, self.watched = everyone[:3], everyone[3:], list(everyone)
        self._times_asked = 0
        settings = SETTINGS.format(milliseconds=timeout_seconds * 1000)
        (directory / "corecast.toml").write_text(settings + network.settings)
        (directory / "key").touch(0o600)
        (directory / "key").write_bytes(subprocess.check_output([BINARY, "cluster", "key"]))

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for node in self.nodes + self.spares:
            node.discard()
            if failure and node.log.exists():
                print_end(node.log, 80)

    def found(self):
        for node in self.nodes:
            node.peers = list(self.nodes)
            node.start()
        self.wait_until_whole()

    def add(self):
        """Starts a spare, which is told of only one member."""
        node = self.spares.pop(0)
        node.peers = [self.nodes[-1]]
        self.nodes.append(node)
        node.start()
        self.wait_until_whole()

    def remove(self, node):
        """Makes it a spare, with an empty directory."""
        self.nodes.remove(node)
        self.spares.append(node)
        # It exits once it has been removed.
        self.watched.remove(node)
        removal = self.nodes[0].run("remove", node.address("cluster"))
        assert removal.returncode == 0, removal.stderr
        self.wait_until_whole()
        node.discard()
        node.wipe()
        self.watched.append(node)

    def others(self, node):
        return [it for it in self.nodes if it is not node]

    def wait(self, why_not, pause=0.02):
        """Waits until `why_not` gives nothing. What it gave last is the text of the failure."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            for it in self.watched:
                it.check()
            if not (why := why_not()):
                return
            assert time.monotonic() < deadline, f"after {PATIENCE_SECONDS} s, {why}"
            time.sleep(pause)

    def wait_until_whole(self, and_spread=False):
        """Gives the leader of each partition, once all nodes serve and, if that is asked for, each leads its share."""
        members, leaders = {it.address("cluster"): it for it in self.nodes}, []

        def why_not():
            # Any node must be able to give the status, so they take turns.
            self._times_asked += 1
            node = self.nodes[self._times_asked % len(self.nodes)]
            answer = node.run("status", "--json")
            if answer.returncode == 0:
                status = json.loads(answer.stdout)
                leaders[:] = [members.get(it["leader"]) for it in status["groups"]]
                is_spread = len(set(leaders)) == min(len(leaders), len(self.nodes)) and all(
                    it["leader"] == it["wanted_leader"] for it in status["groups"]
                )
                if (is_spread or not and_spread) and {it["address"] for it in status["nodes"]} == members.keys():
                    return None
            return f"{node} says:\n{answer.stdout}{answer.stderr}"

        self.wait(why_not, pause=0.1)
        return leaders
