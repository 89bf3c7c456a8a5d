"""Calls a broker's HTTP API."""

import http.client
import json
import subprocess
from typing import NamedTuple

from servers import BINARY, HOST, PATIENCE_SECONDS


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)


def call(broker, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(HOST, broker.ports["http"], timeout=PATIENCE_SECONDS)
    try:
        text = None if body is None else json.dumps(body)
        connection.request(method, path, text, {"Content-Type": "application/json", **(headers or {})})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode(errors="replace"))
    finally:
        connection.close()


def make_durable(broker, name, pattern):
    """Only the native protocol can."""
    server = f"{HOST}:{broker.ports['native']}"
    subprocess.run([BINARY, "sub", pattern, "--durable", name, "--count", "0", "--server", server], check=True)
