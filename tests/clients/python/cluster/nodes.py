"""Three real nodes, whose logs go to files beside their data directories."""

import datetime
import http.client
import itertools
import shutil
import subprocess
import time

from servers import BINARY

TIMEOUT_SECONDS = 0.3
# This only tells a hang from a slow machine.
PATIENCE_SECONDS = 25
# The files are small so that even a short run frees segments and seals a stream's files.
SETTINGS = f"""
    shards = 2
    [cluster]
    timeout = "{TIMEOUT_SECONDS * 1000:.0f}ms"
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
        self._child = None
        self._command = [BINARY, "serve", "--config", directory / "corecast.toml", "--data-dir", self.data_dir]
        self._command += ["--cluster", self.address("cluster"), "--cluster-key-file", directory / "key"]
        self._command += ["--peers", ",".join(f"{it}:{self.ports['cluster']}" for it in network.hosts)]
        for name, flag in (("native", "--listen"), ("nats", "--nats"), ("amqp", "--amqp"), ("http", "--http")):
            self._command += [flag, f"{network.listen_host(host)}:{self.ports[name]}"]

    def __str__(self):
        return self.host

    def address(self, name):
        return f"{self.host}:{self.ports[name]}"

    def start(self):
        with self.log.open("a") as log:
            print("---- started", file=log, flush=True)
            self._child = subprocess.Popen(
                self._prefix + self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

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

    def cluster_status(self):
        command = [BINARY, "cluster", "status", "--http", f"http://{self._local_host}:{self.ports['http']}"]
        return subprocess.run(self._prefix + command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


class Cluster:
    """Whenever it waits, it fails as soon as a node or anything else in `watched` does."""

    def __init__(self, directory, network):
        self.directory, self.network = directory, network
        self.nodes = [Node(directory, network, host) for host in network.hosts]
        self.watched = list(self.nodes)
        # Any node must be able to give the status, so they take turns.
        self._asked = itertools.cycle(self.nodes)
        (directory / "corecast.toml").write_text(SETTINGS + network.settings)
        (directory / "key").touch(0o600)
        (directory / "key").write_bytes(subprocess.check_output([BINARY, "cluster", "key"]))

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for node in self.nodes:
            node.discard()
            if failure and node.log.exists():
                print_end(node.log, 80)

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

    def wait_until_whole(self):
        def why_not():
            node = next(self._asked)
            status = node.cluster_status()
            return status.returncode != 0 and f"{node} says:\n{status.stdout}{status.stderr}"

        self.wait(why_not, pause=0.1)

    def serving(self):
        found = []

        def why_not():
            found.extend(node for node in self.nodes if node.health()[0] == 200)
            return not found and "no node serves"

        self.wait(why_not)
        return found[0]
