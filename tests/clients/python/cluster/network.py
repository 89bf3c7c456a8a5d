"""Where the nodes run: on loopback, or each in a network namespace of its own, where links can be cut."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
from pathlib import Path

from servers import free_ports

PORT_NAMES = ("cluster", "native", "nats", "amqp", "http")
CLONE_NEWNET = 0x40000000


class Loopback:
    """Each node has an address of its own, so that no outgoing connection can take its ports while it is down."""

    settings = ""

    def __init__(self, count=3):
        prefix = f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}"
        self.hosts = [f"{prefix}.{1 + number}" for number in range(count)]
        self.ports = dict(zip(PORT_NAMES, free_ports(len(PORT_NAMES)), strict=True))
        self.is_anonymous = False

    def listen_host(self, host):
        return host

    def inside(self, host):
        return host, []


class Namespaces:
    """A bridge joins the nodes. It is in a fourth namespace with the clients, so the machine's network is untouched.

    While this is entered, the calling thread is in that namespace, as is every thread and process that it starts.
    """

    # Guest gets in only from loopback, and a password is checked only when a core is idle.
    settings = """
        [anonymous]
        read = "*"
        write = "*"
        amqp."/" = { configure = ".*", write = ".*", read = ".*" }
    """

    def __init__(self):
        self.hosts = [f"192.0.2.{number}" for number in (1, 2, 3)]
        self.ports = dict(zip(PORT_NAMES, (7500, 7400, 4222, 5672, 7480), strict=True))
        self.is_anonymous = True
        self._hub = f"corecast-{secrets.token_hex(4)}"
        self._names = {host: f"{self._hub}-{number}" for number, host in enumerate(self.hosts, 1)}

    @staticmethod
    def why_impossible():
        if os.geteuid() != 0:
            return "network namespaces need root"
        if not shutil.which("ip"):
            return "network namespaces need the `ip` command, from iproute2"
        # In a container even root may lack the right.
        name = f"corecast-{secrets.token_hex(4)}"
        trial = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
        if trial.returncode != 0:
            return f"no network namespace can be made here: {trial.stderr.strip()}"
        ip(f"netns delete {name}")
        return None

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            for name in [self._hub, *self._names.values()]:
                ip(f"netns add {name}")
                undo.callback(ip, f"netns delete {name}")
                ip(f"-n {name} link set dev lo up")
            ip(f"-n {self._hub} link add name hub up type bridge")
            ip(f"-n {self._hub} address add 192.0.2.254/24 dev hub")
            for number, (host, name) in enumerate(self._names.items()):
                ip(f"-n {self._hub} link add name node{number} up master hub type veth peer name eth0 netns {name}")
                ip(f"-n {name} address add {host}/24 dev eth0")
                ip(f"-n {name} link set dev eth0 up")
                with entered(name):
                    # The filter drops what comes from an address without a route, which would cut both ways.
                    for device in ("all", "eth0"):
                        Path(f"/proc/sys/net/ipv4/conf/{device}/rp_filter").write_text("0")
            undo.enter_context(entered(self._hub))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def listen_host(self, host):
        return "0.0.0.0"

    def inside(self, host):
        """Gives the address at which a command reaches the node as guest, and the prefix that runs it there."""
        return "127.0.0.1", ["ip", "netns", "exec", self._names[host]]

    @contextlib.contextmanager
    def cut(self, directions):
        """Drops what the first node of each pair sends to the second."""
        with contextlib.ExitStack() as undo:
            for sender, receiver in directions:
                ip(f"-n {self._names[sender.host]} route add blackhole {receiver.host}")
                undo.callback(ip, f"-n {self._names[sender.host]} route delete blackhole {receiver.host}")
            yield


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def entered(name):
    with open("/proc/thread-self/ns/net") as home, open(f"/var/run/netns/{name}") as other:
        set_namespace(other)
        try:
            yield
        finally:
            set_namespace(home)


def set_namespace(file):
    # Python has this call only from 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")
