"""The environment chooses what is compared.

CORECAST_AMQP_SEEDS  one seed, such as `17`, or a range, such as `100-999`
RABBITMQ_PORT        a RabbitMQ that is already running on 127.0.0.1
CORECAST_AMQP_PORT   likewise a corecast. With RabbitMQ's port here, the test shows whether a seed is a race.
"""

import os

import pytest

from servers import SHARD_COUNTS, Broker, RabbitMq

from .generate import Generator
from .play import Player

RUNNING_PORT = os.environ.get("CORECAST_AMQP_PORT")


def seeds():
    first, _, last = os.environ.get("CORECAST_AMQP_SEEDS", "0-39").partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.fixture(scope="module")
def rabbitmq_port(tmp_path_factory):
    if port := os.environ.get("RABBITMQ_PORT"):
        yield int(port)
        return
    server = RabbitMq(tmp_path_factory.mktemp("rabbitmq"))
    yield server.port
    server.stop()


@pytest.fixture(scope="module")
def recordings():
    return {}


@pytest.fixture(scope="module", params=["running"] if RUNNING_PORT else SHARD_COUNTS, ids="shards={}".format)
def corecast_port(request, tmp_path_factory):
    if RUNNING_PORT:
        yield int(RUNNING_PORT)
        return
    broker = Broker(tmp_path_factory.mktemp("corecast"), request.param)
    yield broker.ports["amqp"]
    broker.stop()


def record(seed, port):
    """Gives each step with its outcome."""
    generator, recording = Generator(seed), []
    with Player(port) as player:
        for step in generator.steps():
            outcome = player.play(step)
            generator.model.follow(step, outcome)
            recording.append((step, outcome))
    return recording


def first_difference(recording, port):
    """Gives the lines of a report: the steps so far, what both servers answered, and where they part."""
    story, lanes_before = [], {}
    with Player(port) as player:
        for number, (step, expected) in enumerate(recording, 1):
            story += [f"{number:3} {step.place} {command}" for command in step.commands]
            try:
                actual = player.play(step, expected).lanes
            except Exception as error:  # A frame that pika cannot decode needs the story too.
                return [*story, f"corecast: {error!r}", "RabbitMQ:", *news(expected.lanes, lanes_before)]
            if actual != expected.lanes:
                return [*story, f"Step {number} differs.", *differences(expected.lanes, actual)]
            story += news(actual, lanes_before)
            lanes_before = {name: lines for name, lines in actual.items() if name.startswith("queue")}
    return []


def news(lanes, before):
    return [f"        {name}: {line}" for name, lines in lanes.items() if lines != before.get(name) for line in lines]


def differences(expected, actual):
    for name in sorted(expected | actual):
        if expected.get(name) != actual.get(name):
            yield name
            yield from (f"  RabbitMQ: {line}" for line in expected.get(name, ["nothing"]))
            yield from (f"  corecast: {line}" for line in actual.get(name, ["nothing"]))


def as_text(recording):
    return [([*map(str, step.commands)], outcome.lanes) for step, outcome in recording]


@pytest.mark.timeout(180)
@pytest.mark.parametrize("seed", seeds())
def test_corecast_answers_as_rabbitmq_does(seed, recordings, rabbitmq_port, corecast_port):
    if seed not in recordings:
        recordings[seed] = record(seed, rabbitmq_port)
    if report := first_difference(recordings[seed], corecast_port):
        is_steady = as_text(record(seed, rabbitmq_port)) == as_text(recordings[seed])
        warning = [] if is_steady else ["RabbitMQ answered otherwise on a second run, so this seed may be a race."]
        pytest.fail("\n".join([*report, *warning, f"CORECAST_AMQP_SEEDS={seed}"]), pytrace=False)
