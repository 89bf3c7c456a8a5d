"""Client libraries' own integration tests, where a script that fetches and runs them lies beside the repository."""

import subprocess

import pytest

from servers import ROOT

SUITES = ROOT.parent / "shared/peers/suites.sh"


@pytest.mark.skipif(not SUITES.exists(), reason=f"{SUITES} is missing")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("library", ["py-amqp", "kombu", "pika"])
def test_a_library_passes_its_own_tests(library, broker):
    assert subprocess.run([SUITES, library, str(broker.ports["amqp"])]).returncode == 0
