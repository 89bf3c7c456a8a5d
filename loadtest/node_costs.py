#!/usr/bin/env python3
"""Measures what one message costs each node of a cluster, in CPU time and in bytes between nodes, for several sizes.

Each cluster is on loopback, with its data under TMPDIR. Every node has one shard, and leads one partition.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

PATIENCE_SECONDS = 120
REST_SECONDS = 2
# Each node has a loopback address of its own, so all can have the same ports.
PEER_PORT, NATIVE_PORT, HTTP_PORT = 17500, 17400, 17480
BYSTANDER = "no part"


class Cost(NamedTuple):
    cpu_ns: float
    sent: float
    received: float


class Load(NamedTuple):
    name: str
    scenario: list[str]
    # The first word of the scenario's subject.
    family: str
    is_persistent: bool = False
    # Whether the clients are on nodes that have no copy of the owner's log.
    is_apart: bool = False


LOADS = [
    Load("plain", ["one-to-one"], "load"),
    Load("persistent", ["persistent", "--drain"], "kept", is_persistent=True),
    Load("persistent, apart", ["persistent", "--drain"], "kept", is_persistent=True, is_apart=True),
]


def host_of(address: str) -> str:
    return address.rpartition(":")[0]


class Cluster:
    """`nodes` has the process of each node, by its host."""

    def __init__(self, programs: Path, nodes: dict[str, subprocess.Popen[bytes]]) -> None:
        self.programs, self.nodes = programs, nodes

    def wait_for(self, what: str, path: str, find: Callable[[Any], Any]) -> Any:
        """Asks the HTTP API until `find` gives something for its answer."""
        deadline, opener = (
            time.monotonic() + PATIENCE_SECONDS,
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )
        url = f"http://{next(iter(self.nodes))}:{HTTP_PORT}{path}"
        while time.monotonic() < deadline and all(node.poll() is None for node in self.nodes.values()):
            with contextlib.suppress(OSError), opener.open(url, timeout=10) as answer:
                if found := find(json.load(answer)):
                    return found
            time.sleep(0.2)
        raise RuntimeError(f"it never happened that {what}")

    def groups(self) -> Any:
        """Gives the partitions' groups, once all copies are in step and every node leads one."""

        def find(status: Any) -> Any:
            leaders = {it["leader"] for it in status["groups"]}
            return status["is_healthy"] and len(leaders) == len(self.nodes) and status["groups"]

        return self.wait_for("the leaders were spread", "/api/cluster", find)

    def publish(self, load: Load, messages: int, publisher: str, subscriber: str) -> None:
        command = [str(self.programs / "corecast-loadtest"), *load.scenario, "--messages", str(messages)]
        command += ["--warm-up", "0s", "--server", f"corecast://{publisher}:{NATIVE_PORT}"]
        command += ["--subscriber-server", f"corecast://{subscriber}:{NATIVE_PORT}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=PATIENCE_SECONDS)

    def partition_of(self, load: Load, messages: int) -> int:
        """Only a family with traffic is listed, so this publishes some, which also warms the nodes up."""
        self.publish(load, messages, *list(self.nodes)[:2])
        listed = self.wait_for(
            f"the family {load.family} was listed",
            "/api/families",
            lambda page: [it for it in page["items"] if it["name"] == load.family],
        )
        return int(listed[0]["shard"])

    def _totals(self) -> dict[tuple[str, str], Cost]:
        """Gives each node's CPU time, and the bytes of each of its sockets to other nodes."""
        hosts = {node.pid: host for host, node in self.nodes.items()}
        ends = " or ".join(f"{end} {host}:{PEER_PORT}" for host in self.nodes for end in ("src", "dst"))
        totals = {}
        for line in subprocess.check_output(["ss", "-tinpHO", "state", "established", ends], text=True).splitlines():
            fields = {name: int(value) for name, value in re.findall(r"\b(pid|bytes_\w+)[=:](\d+)", line)}
            if host := hosts.get(fields.get("pid", 0)):
                cost = Cost(0, fields.get("bytes_acked", 0), fields.get("bytes_received", 0))
                totals[host, " ".join(line.split()[2:4])] = cost
        if not totals:
            raise RuntimeError("ss shows no socket between the nodes; check that it may see their processes")
        for pid, host in hosts.items():
            # This is how Linux numbers the CPU clock of another process.
            totals[host, "CPU"] = Cost(time.clock_gettime_ns(~pid << 3 | 2), 0, 0)
        return totals

    def meter(self, work: Callable[[], None]) -> tuple[dict[str, list[float]], float]:
        """Gives the figures of a `Cost` for each node during `work`, and the seconds that it took."""
        before, start = self._totals(), time.monotonic()
        work()
        after, seconds = self._totals(), time.monotonic() - start
        spent = {host: [0.0, 0.0, 0.0] for host in self.nodes}
        for key, now in after.items():
            then = before.get(key, Cost(0, 0, 0))
            spent[key[0]] = [total + new - old for total, new, old in zip(spent[key[0]], now, then, strict=True)]
        return spent, seconds

    def measure(self, load: Load, messages: int) -> dict[str, list[Cost]]:
        """Gives the costs of one message by the part that a node plays, or nothing if there are too few nodes."""
        partition = self.partition_of(load, max(1, messages // 10))
        group = self.groups()[partition]
        owner, copies = host_of(group["leader"]), {host_of(it["node"]) for it in group["copies"]}
        seats = [it for it in self.nodes if it != owner and (it not in copies) == load.is_apart]
        if len(seats) < 2:
            return {}
        parts = {seats[0]: ["publisher"], owner: ["owner"], seats[1]: ["subscriber"]}
        for follower in copies - {owner} if load.is_persistent else ():
            parts.setdefault(follower, []).append("follower")

        resting, rest_seconds = self.meter(lambda: time.sleep(REST_SECONDS))
        working, seconds = self.meter(lambda: self.publish(load, messages, seats[0], seats[1]))
        if self.groups()[partition]["term"] != group["term"]:
            raise RuntimeError("the owner changed during the run; try again on a quieter machine")
        costs: dict[str, list[Cost]] = {}
        for host in dict.fromkeys([*parts, *self.nodes]):
            pairs = zip(working[host], resting[host], strict=True)
            cost = Cost(*((work - rest * seconds / rest_seconds) / messages for work, rest in pairs))
            costs.setdefault(" and ".join(parts.get(host, [BYSTANDER])), []).append(cost)
        return costs


@contextlib.contextmanager
def serve(programs: Path, size: int) -> Iterator[Cluster]:
    prefix, cores = f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}", sorted(os.sched_getaffinity(0))
    hosts, corecast = [f"{prefix}.{1 + number}" for number in range(size)], str(programs / "corecast")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        directory, nodes = Path(name), {}
        (directory / "key").write_bytes(subprocess.check_output([corecast, "cluster", "key"]))
        (directory / "config.toml").write_text(f"cluster = {{ partitions = {size}, copies = 3 }}")
        for number, host in enumerate(hosts):
            # A shard stays on the first core that it may use, so the nodes are dealt out to the cores.
            command = ["taskset", "-c", str(cores[number % len(cores)]), corecast, "serve", "--shards", "1"]
            command += ["--config", "config.toml", "--data-dir", host, "--cluster-key-file", "key"]
            command += ["--cluster", f"{host}:{PEER_PORT}", "--peers", ",".join(f"{it}:{PEER_PORT}" for it in hosts)]
            command += [
                "--listen",
                f"{host}:{NATIVE_PORT}",
                "--http",
                f"{host}:{HTTP_PORT}",
                "--nats=off",
                "--amqp=off",
            ]
            with (directory / f"{host}.log").open("w") as log:
                nodes[host] = running.enter_context(subprocess.Popen(command, cwd=directory, stderr=log))
            running.callback(nodes[host].kill)
        try:
            cluster = Cluster(programs, nodes)
            cluster.groups()
            yield cluster
        except (RuntimeError, subprocess.SubprocessError) as error:
            for host in hosts:
                print(f"{host}:", *(directory / f"{host}.log").read_text().splitlines()[-5:], sep="\n", file=sys.stderr)
            sys.exit(f"{error}; the ends of the nodes' logs are above")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the directory that has corecast and corecast-loadtest")
    parser.add_argument("--nodes", type=int, nargs="+", choices=range(3, 10), default=[3, 5, 7], help="the sizes")
    parser.add_argument("--messages", type=int, default=2_000_000, help="plain ones; a tenth as many are persistent")
    arguments = parser.parse_args()
    if arguments.messages < 10:
        parser.error("--messages must be at least 10")
    if not all((arguments.programs / it).is_file() for it in ("corecast", "corecast-loadtest")):
        parser.error(f"{arguments.programs} lacks the programs; run cargo build --release --workspace")

    rows = []
    for size in arguments.nodes:
        with serve(arguments.programs.resolve(), size) as cluster:
            for load in LOADS:
                print(f"{size} nodes: {load.name}", file=sys.stderr)
                messages = arguments.messages // 10 if load.is_persistent else arguments.messages
                for part, costs in cluster.measure(load, messages).items():
                    rows.append((load, part, size, Cost(*map(max, zip(*costs, strict=True)))))

    print("| load | the node's part | nodes | CPU, ns | bytes sent | bytes received |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    # The sizes of one part are kept together, since it is they that are compared.
    order = [row[:2] for row in rows]
    for load, part, size, cost in sorted(rows, key=lambda row: (LOADS.index(row[0]), order.index(row[:2]))):
        print(f"| {load.name} | {part} | {size} | {cost.cpu_ns:,.0f} | {cost.sent:,.1f} | {cost.received:,.1f} |")
    if any(not load.is_persistent and part == BYSTANDER and cost.received > 1 for load, part, _, cost in rows):
        sys.exit("a node that has no part in the plain feed has received some of it")


if __name__ == "__main__":
    main()
