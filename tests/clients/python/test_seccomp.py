"""The broker and its commands under deploy/seccomp.json, loaded by libseccomp as a container runtime loads it."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from servers import BINARY, HOST, ROOT, SHARD_COUNTS, Process, free_ports

ALLOW, ERRNO, EPERM, MASKED_EQ = 0x7FFF0000, 0x00050000, 1, 7
CONFINED = [sys.executable, __file__]


class Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


def load_profile() -> None:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ERRNO | EPERM))
    for rule in json.loads((ROOT / "deploy/seccomp.json").read_text())["syscalls"]:
        action = ALLOW if rule["action"] == "SCMP_ACT_ALLOW" else ERRNO | rule["errnoRet"]
        tests = [Comparison(it["index"], MASKED_EQ, it["value"], it["valueTwo"]) for it in rule.get("args", [])]
        for name in rule["names"]:
            number = library.seccomp_syscall_resolve_name(name.encode())
            array = (Comparison * len(tests))(*tests)
            assert library.seccomp_rule_add_array(context, action, number, len(tests), array) == 0, name
    assert library.seccomp_load(context) == 0


def run(*args: str | Path) -> str:
    done = subprocess.run([*CONFINED, BINARY, *args], capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_profile_is_in_force(tmp_path: Path) -> None:
    done = subprocess.run([*CONFINED, "chmod", "700", tmp_path], capture_output=True, text=True, check=False)
    assert "not permitted" in done.stderr


@pytest.mark.parametrize("shards", SHARD_COUNTS)
def test_the_broker_and_its_commands_work(tmp_path: Path, shards: int) -> None:
    native, http = (f"{HOST}:{port}" for port in free_ports(2))
    listeners = ["--listen", native, "--http", http, "--nats", "off", "--amqp", "off"]
    serve = [*CONFINED, BINARY, "serve", "--data-dir", tmp_path / "data", "--shards", str(shards), *listeners]
    broker, server = Process(serve, r"\bready\b"), ["--server", f"corecast://{native}"]
    try:
        (tmp_path / "report").write_text("figures")
        run("send-file", "files.in", tmp_path / "report", "--state-dir", tmp_path / "state", *server)
        run("recv-file", "files.in", tmp_path / "inbox", "--count", "1", *server)
        assert (tmp_path / "inbox/report").read_text() == "figures"
        run("pub", "jobs", "one", "--queue", "--persistent", *server)
        run("definitions", "export", tmp_path / "definitions.json", "--http", http)
        (tmp_path / "existing").mkdir()
        for backup in tmp_path / "new/monday", tmp_path / "existing":
            run("backup", backup, "--http", http)
            assert 'queue "jobs": 1 messages' in run("check", "--data-dir", backup)
            assert all(path.stat().st_mode & 0o077 == 0 for path in backup.rglob("*") if path.name != "lock")
    finally:
        assert broker.stop() == 0, broker.log


if __name__ == "__main__":
    load_profile()
    os.execvp(sys.argv[1], sys.argv[1:])
