"""Real server processes, on free loopback ports."""

import contextlib
import os
import queue
import re
import socket
import subprocess
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BINARY = os.environ.get("CORECAST_BIN", ROOT / "target/debug/corecast")
HOST = "127.0.0.1"
# Shards that share a core are preempted mid-step, which shows races.
SHARD_COUNTS = [1, max(3, len(os.sched_getaffinity(0)) + 1)]
PATIENCE_SECONDS = 10


class Process:
    """A server that is serving once a line of its output matches `ready`."""

    def __init__(self, command, ready, env=None, patience=PATIENCE_SECONDS):
        self._lines = []
        self._child = subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        outcome = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=[ready, outcome], daemon=True)
        self._reader.start()
        with contextlib.suppress(queue.Empty):
            if outcome.get(timeout=patience):
                return
        self.stop()
        raise RuntimeError(f"{command[0]} did not become ready:\n{self.log}")

    @property
    def log(self):
        return "".join(self._lines)

    def _read(self, ready, outcome):
        # To the end, since a full pipe would block the server.
        with self._child.stdout as lines:
            for line in lines:
                self._lines.append(line)
                if re.search(ready, line):
                    outcome.put(True)
        outcome.put(False)

    def stop(self):
        """Sends SIGTERM, and SIGKILL if that is not enough. Gives the exit status."""
        self._child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(PATIENCE_SECONDS)
        self._child.kill()
        self._reader.join()
        return self._child.wait()


class Broker:
    """corecast. `ports` has the port of each protocol, by its name in the `ready` line."""

    LISTENERS = (("native", "--listen"), ("nats", "--nats"), ("amqp", "--amqp"), ("http", "--http"))

    def __init__(self, data_dir, shards, *flags):
        self._command = [BINARY, "serve", "--data-dir", data_dir, "--shards", str(shards), "--log-level", "info"]
        self._command += flags
        self.ports = {}
        self.start()

    def url(self, protocol):
        return f"{protocol}://{HOST}:{self.ports[protocol]}"

    def start(self):
        """After `stop`, starts again on the same ports."""
        listeners = [f"{flag}={HOST}:{self.ports.get(name, 0)}" for name, flag in self.LISTENERS]
        self._process = Process(self._command + listeners, r"\bready\b")
        self.ports = {name: int(port) for name, port in re.findall(rf"(\w+)={HOST}:(\d+)", self._process.log)}

    def stop(self):
        status, log = self._process.stop(), self._process.log
        assert status == 0, f"the broker ended with {status}:\n{log}"
        assert "panicked" not in log, log


class NatsServer:
    """nats-server, from PATH."""

    def __init__(self, *flags):
        self._process = Process(["nats-server", "--addr", HOST, "--port", "-1", *flags], "Server is ready")
        self.port = int(re.search(rf"client connections on {HOST}:(\d+)", self._process.log)[1])

    def stop(self):
        self._process.stop()


class RabbitMq:
    """rabbitmq-server, from RABBITMQ_BIN_DIR or else PATH, with an Erlang port mapper of its own."""

    def __init__(self, directory):
        self.port, mapper_port, node_port = free_ports(3)
        settings = {
            "listeners.tcp.default": f"{HOST}:{self.port}",
            "distribution.listener.interface": HOST,
            "deprecated_features.permit.global_qos": "true",
            "deprecated_features.permit.transient_nonexcl_queues": "true",
        }
        (directory / "rabbitmq.conf").write_text("".join(f"{name} = {value}\n" for name, value in settings.items()))
        env = os.environ | {
            "PATH": os.pathsep.join(filter(None, [os.environ.get("RABBITMQ_BIN_DIR"), os.environ["PATH"]])),
            "HOME": str(directory),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(mapper_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_DIST_PORT": str(node_port),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_LOG_BASE": str(directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_NODENAME": "reference@localhost",
            # On one scheduler, a queue cannot be left behind by a thread that has lost its core.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 -start_epmd false",
            # Without it a shell stays between this process and the server, and SIGKILL would end only the shell.
            "RABBITMQ_ALLOW_INPUT": "1",
        }
        with contextlib.ExitStack() as started:
            started.callback(Process(["epmd", "-d"], "epmd running", env).stop)
            started.callback(Process(["rabbitmq-server", "-noinput"], "startup complete", env, 120).stop)
            self._processes = started.pop_all()

    def stop(self):
        self._processes.close()


def free_ports(count):
    """For servers that cannot choose a port and tell it."""
    with contextlib.ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]
