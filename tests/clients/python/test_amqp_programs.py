"""Debian's amqp-tools and RabbitMQ's Java client, against the real broker. `run` puts them on PATH and CLASSPATH."""

import subprocess

from servers import HOST, ROOT

EMPTY_QUEUE_STATUS = 2


def run(*command, stdin=b"", status=0):
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=25)
    assert done.returncode == status, done.stderr.decode()
    return done.stdout


def test_amqp_tools_publish_get_and_consume(broker):
    def tool(name, *arguments, **options):
        return run(f"amqp-{name}", "--url", broker.url("amqp"), *arguments, **options)

    several_frames = bytes(range(256)) * 2000
    assert tool("declare-queue", "--durable", "--queue", "jobs") == b"jobs\n"
    tool("publish", "--routing-key", "jobs", "--persistent", stdin=several_frames)
    assert tool("get", "--queue", "jobs") == several_frames

    tool("publish", "--routing-key", "jobs", "--line-buffered", stdin=b"one\ntwo\n")
    assert tool("consume", "--queue", "jobs", "--count", "2", "cat") == b"one\ntwo\n"
    tool("get", "--queue", "jobs", status=EMPTY_QUEUE_STATUS)
    assert tool("delete-queue", "--queue", "jobs") == b"0\n"


def test_the_java_client_publishes_and_consumes(broker):
    output = run("java", ROOT / "tests/clients/java/RoundTrip.java", HOST, str(broker.ports["amqp"]))
    assert output.decode().splitlines() == [
        "returned NO_ROUTE",
        "to eu.de, Long 7",
        "to eu.fr, Long 7",
        "left 0",
        "cancelled",
    ]
