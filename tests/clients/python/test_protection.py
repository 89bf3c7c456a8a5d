"""The Python example, against what `corecast pub` scrambles."""

import subprocess
import sys

from servers import BINARY, HOST, ROOT


def test_the_example_opens_what_pub_scrambles_and_reports_the_rest(broker, tmp_path):
    old, new, other = (subprocess.check_output([BINARY, "keygen"], text=True).strip() for _ in range(3))
    held = tmp_path / "held.key"
    held.write_bytes(f"\ufeff# orders\r\n{new}\r\n\r\n\ufeff{old} # until May\r\n".encode())

    def publish(payload, key):
        command = [BINARY, "pub", "orders.台積電", payload, "--server", f"{HOST}:{broker.ports['native']}"]
        if key:
            (tmp_path / "pub.key").write_text(key)
            command += ["--key-file", tmp_path / "pub.key"]
        subprocess.run(command, check=True)

    command = [sys.executable, "-X", "utf8", ROOT / "examples/open_scrambled.py", broker.url("nats"), "orders.>", held]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as example:
        try:
            assert example.stderr.readline() == "subscribed\n"
            for key, cause in [(None, "not scrambled"), (other, other[:8]), (old[:9] + other[9:], "key is wrong")]:
                publish("unread", key)
                assert cause in example.stderr.readline()
            for payload, key in [("buy 100", old), ("", new), ("賣 5", new)]:
                publish(payload, key)
                assert example.stdout.readline() == payload + "\n"
        finally:
            example.kill()
