import pytest

from servers import SHARD_COUNTS, Broker


@pytest.fixture(params=SHARD_COUNTS, ids="shards={}".format)
def broker(request, tmp_path):
    """A broker of the test's own. One that panics, or does not stop cleanly, fails the test."""
    broker = Broker(tmp_path, request.param)
    yield broker
    broker.stop()
