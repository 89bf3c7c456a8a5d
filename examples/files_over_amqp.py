"""Sends or receives one file over AMQP, in the chunks of `corecast send-file`. Needs `pip install pika grpcio-tools`.

python examples/files_over_amqp.py amqp://127.0.0.1:5672 send SUBJECT FILE
python examples/files_over_amqp.py amqp://127.0.0.1:5672 receive SUBJECT DIR

It shows the format. Unlike the commands, it does not resume, wait for room, or take folders.
"""

import hashlib
import itertools
import os
import sys
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import pika  # type: ignore[import-untyped]

sys.path.append(str(Path(__file__).resolve().parents[1] / "proto"))
proto = grpc.protos("corecast_file.proto")
CHUNK_SIZE = 128 * 1024
WEEK_MS = 7 * 24 * 60 * 60 * 1000


def send(channel: Any, subject: str, path: Path) -> None:
    transfer_id, digest = os.urandom(16), hashlib.sha256()
    properties = pika.BasicProperties(delivery_mode=2, expiration=str(WEEK_MS), headers={"Corecast-Queue": "true"})
    channel.confirm_delivery()
    with path.open("rb") as file:
        for number in itertools.count():
            content = file.read(CHUNK_SIZE)
            digest.update(content)
            chunk = proto.Chunk(header={"version": 1}, transfer_id=transfer_id, number=number, length=len(content))
            chunk.data.add(content=content)
            chunk.end = len(content) < CHUNK_SIZE
            if number == 0 or chunk.end:
                chunk.header.transfer.name = path.name
            if chunk.end:
                chunk.header.transfer.size, chunk.header.transfer.sha256 = file.tell(), digest.digest()
            key = f"{subject}.{transfer_id.hex()}" if number else subject
            channel.basic_publish("amq.subjects", key, chunk.SerializeToString(), properties)
            if chunk.end:
                return


def receive(channel: Any, subject: str, folder: Path) -> None:
    channel.basic_qos(prefetch_count=1)
    method, _, body = next(channel.consume(f"amq.subjects.{subject}"))
    chunk = proto.Chunk.FromString(body)
    name, queue = chunk.header.transfer.name, f"amq.subjects.{subject}.{chunk.transfer_id.hex()}"
    if chunk.header.transfer.is_folder or Path(name).name != name or os.path.lexists(folder / name):
        sys.exit(f"{name!r} is a folder, is no plain name, or exists; leave it to `corecast recv-file`")
    channel.cancel()
    channel.basic_qos(prefetch_count=96)
    chunks, digest = channel.consume(queue, exclusive=True), hashlib.sha256()
    ahead, part = {0: (method, chunk)}, folder / f".{chunk.transfer_id.hex()}.part"
    with part.open("wb") as file:
        for number in itertools.count():
            # Chunks may come twice, and up to 31 places early.
            while number not in ahead:
                method, _, body = next(chunks)
                chunk = proto.Chunk.FromString(body)
                if chunk.number < number or chunk.number in ahead:
                    channel.basic_ack(method.delivery_tag)
                elif chunk.number >= number + (1 if chunk.end else 32):
                    sys.exit(f"chunk {number} is missing, or the sender has cancelled; have the file sent again")
                else:
                    ahead[chunk.number] = method, chunk
            method, chunk = ahead.pop(number)
            for piece in chunk.data:
                file.write(piece.content)
                digest.update(piece.content)
            file.flush()
            os.fsync(file.fileno())
            channel.basic_ack(method.delivery_tag)
            if chunk.end:
                break
    if digest.digest() != chunk.header.transfer.sha256:
        sys.exit("the hash is wrong; have the file sent again")
    part.rename(folder / name)


if __name__ == "__main__":
    if len(sys.argv) != 5 or sys.argv[2] not in ("send", "receive"):
        sys.exit(__doc__)
    with pika.BlockingConnection(pika.URLParameters(sys.argv[1])) as connection:
        (send if sys.argv[2] == "send" else receive)(connection.channel(), sys.argv[3], Path(sys.argv[4]))
