import logging

import pytest


@pytest.fixture(autouse=True)
def quiet_pika(caplog):
    """It logs a traceback for every refused connection, which would bury the nodes' logs."""
    caplog.set_level(logging.CRITICAL, "pika")
