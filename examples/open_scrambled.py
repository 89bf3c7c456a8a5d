"""Prints the scrambled messages of a subject, received over NATS. Needs `pip install nats-py pynacl`.

python examples/open_scrambled.py nats://127.0.0.1:4222 'orders.>' orders.key
"""

import asyncio
import sys
from pathlib import Path

import nats
from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_decrypt as decrypt
from nacl.exceptions import CryptoError

START = b"\xc0CS\x01"


def read_keys(path: Path) -> dict[bytes, bytes]:
    """Gives each secret by its ID."""
    text = path.read_text(encoding="utf-8").replace("\ufeff", "")
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return {bytes.fromhex(line[:8]): bytes.fromhex(line[9:]) for line in lines if line}


def unscramble(keys: dict[bytes, bytes], subject: str, payload: bytes) -> bytes:
    """Raises ValueError unless one of the keys sealed the payload for this subject."""
    if not payload.startswith(START) or len(payload) < 48:
        raise ValueError("it is not scrambled, or is cut short")
    head, key_id, nonce, sealed = payload[:8], payload[4:8], payload[8:32], payload[32:]
    if key_id not in keys:
        raise ValueError(f"the key {key_id.hex()} is not in the key file")
    try:
        return decrypt(sealed, head + subject.encode(), nonce, keys[key_id])
    except CryptoError:
        raise ValueError("it was altered or moved, or the key is wrong") from None


async def main(url: str, pattern: str, key_file: str) -> None:
    keys = read_keys(Path(key_file))
    client = await nats.connect(url)
    subscription = await client.subscribe(pattern)
    await client.flush()
    print("subscribed", file=sys.stderr)
    async for message in subscription.messages:
        try:
            print(unscramble(keys, message.subject, message.data).decode(errors="backslashreplace"), flush=True)
        except ValueError as error:
            print(f"cannot open a message to {message.subject}: {error}", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
