"""To run other seeds, set CORECAST_SEEDS to one, such as `17`, or to a range, such as `3000-9999`."""

import os

import pytest

from servers import NatsServer

from .generate import Generator
from .outcome import outcome
from .play import play


def seeds():
    first, _, last = os.environ.get("CORECAST_SEEDS", "0-2999").partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.fixture(scope="module")
def cases():
    """Each seed, with its sequence and nats-server's outcome."""
    server = NatsServer()
    try:
        sequences = {seed: Generator(seed).sequence() for seed in seeds()}
        return [(seed, turns, outcome(play(turns, server.port))) for seed, turns in sequences.items()]
    finally:
        server.stop()


def differences(expected, actual):
    return [
        f"{name}\n  nats-server: {expected.get(name)}\n  corecast:    {actual.get(name)}"
        for name in sorted(expected | actual)
        if expected.get(name) != actual.get(name)
    ]


@pytest.mark.timeout(600)
def test_corecast_delivers_what_nats_server_does(cases, broker):
    for seed, turns, expected in cases:
        try:
            faults = differences(expected, outcome(play(turns, broker.ports["nats"])))
        except OSError as error:
            faults = [repr(error)]
        if faults:
            pytest.fail("\n".join([f"CORECAST_SEEDS={seed}", *map(str, turns), *faults]), pytrace=False)
