"""An ordinary Celery application, for test_celery.py. CELERY_BROKER_URL names its broker."""

import json
import time

from celery import Celery
from kombu import Exchange, Queue

app = Celery("celery_app")
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_default_queue="quorum",
    task_queues=[
        # With a direct exchange, the worker holds a task until its countdown is over.
        Queue("classic", Exchange("classic", "direct"), "classic"),
        # With a topic exchange and a quorum queue, Celery has the broker hold it, in a ladder of queues with TTLs.
        Queue("quorum", Exchange("quorum", "topic"), "quorum", queue_arguments={"x-queue-type": "quorum"}),
    ],
)


@app.task(bind=True)
def succeed_at_the_third_try(self, journal):
    attempt = {"time": time.time(), "retries": self.request.retries, "exchange": self.request.delivery_info["exchange"]}
    with open(journal, "a") as file:
        file.write(json.dumps(attempt) + "\n")
    if self.request.retries < 2:
        raise self.retry(countdown=1)
