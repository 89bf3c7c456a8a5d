"""Celery's countdowns and retries, with its own worker, against the real broker."""

import itertools
import json
import sys
import time
from pathlib import Path

import pytest

from celery_app import app, succeed_at_the_third_try
from servers import PATIENCE_SECONDS, SHARD_COUNTS, Process

# A TTL runs by the broker's clock, which counts whole milliseconds.
ROUNDING_SECONDS = 0.002


@pytest.fixture
def worker(broker, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", broker.url("amqp"))
    celery = [sys.executable, "-m", "celery", "--workdir", Path(__file__).parent, "--app", "celery_app"]
    worker = Process([*celery, "worker", "--concurrency", "1", "--loglevel", "INFO"], r" ready\.", patience=20)
    yield worker
    worker.stop()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("broker", SHARD_COUNTS[-1:], indirect=True)
def test_countdowns_and_retries_wait_in_the_worker_and_in_the_broker(worker, tmp_path_factory):
    journals, sent = tmp_path_factory.mktemp("journals"), time.time()
    # A task that the broker has held comes from the exchange at the foot of Celery's ladder.
    exchanges = {"classic": "", "quorum": "celery_delayed_delivery"}
    with app.connection_for_write() as connection:
        for queue in exchanges:
            succeed_at_the_third_try.apply_async(
                [str(journals / queue)], countdown=1, queue=queue, connection=connection
            )

    while worker.log.count(" succeeded in ") < len(exchanges):
        assert time.time() < sent + 3 + PATIENCE_SECONDS, worker.log
        time.sleep(0.05)

    for queue, exchange in exchanges.items():
        attempts = [json.loads(line) for line in (journals / queue).read_text().splitlines()]
        assert [(it["retries"], it["exchange"]) for it in attempts] == [(count, exchange) for count in range(3)]
        times = [sent, *(it["time"] for it in attempts)]
        assert all(later - earlier >= 1 - ROUNDING_SECONDS for earlier, later in itertools.pairwise(times)), times
