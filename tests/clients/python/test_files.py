"""The Python example and the published .proto, against `corecast send-file` and `recv-file`."""

import hashlib
import os
import subprocess
import sys

import grpc
import pika
import pytest

from servers import BINARY, HOST, ROOT


def corecast(broker, *args):
    subprocess.run([BINARY, *args, "--server", f"{HOST}:{broker.ports['native']}"], check=True)


def example(broker, *args):
    subprocess.run([sys.executable, ROOT / "examples/files_over_amqp.py", broker.url("amqp"), *args], check=True)


@pytest.mark.parametrize("size", [0, 1_000_000])
def test_the_example_sends_what_recv_file_takes_and_takes_what_send_file_sends(broker, tmp_path, size):
    source, there, back = tmp_path / "季報 2026.pdf", tmp_path / "there", tmp_path / "back"
    source.write_bytes(os.urandom(size))
    back.mkdir()
    example(broker, "send", "files.in", source)
    corecast(broker, "recv-file", "files.in", there, "--count", "1")
    corecast(broker, "send-file", "files.in", there / source.name, "--state-dir", tmp_path / "notes")
    example(broker, "receive", "files.in", back)
    assert [(path.name, path.read_bytes()) for path in back.iterdir()] == [(source.name, source.read_bytes())]


def test_a_folder_and_its_hash_are_as_the_proto_says(broker, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "proto")
    (tmp_path / "folder/b").mkdir(parents=True)
    (tmp_path / "folder/b/c").write_bytes(b"content")
    (tmp_path / "folder/b/c").chmod(0o640)
    corecast(broker, "send-file", "files", tmp_path / "folder", "--state-dir", tmp_path / "notes")
    with pika.BlockingConnection(pika.URLParameters(broker.url("amqp"))) as connection:
        _, _, body = next(connection.channel().consume("amq.subjects.files"))

    chunk, chain = grpc.protos("corecast_file.proto").Chunk.FromString(body), bytes(32)
    for piece in chunk.data:
        kind, content = bytes([piece.entry.is_folder]), hashlib.sha256(piece.content).digest()
        chain = hashlib.sha256(chain + kind + content + piece.entry.path.encode()).digest()
    assert [(piece.entry.path, piece.entry.is_folder) for piece in chunk.data] == [("b", True), ("b/c", False)]
    transfer = chunk.header.transfer
    assert (transfer.name, transfer.is_folder, transfer.size, transfer.sha256) == ("folder", True, 7, chain)
    assert (chunk.end, chunk.length, chunk.data[1].entry.mode) == (True, 7, 0o640)
