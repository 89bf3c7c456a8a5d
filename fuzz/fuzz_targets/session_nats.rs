//! NATS sessions, over a whole broker.
#![no_main]

use corecast::protocol::Protocol;
use corecast_fuzz::session;

fn frame(choice: u8, bytes: &[u8]) -> Vec<u8> {
    let publish = |line: &[u8], payload: &[u8]| [line, b"\r\n", payload, b"\r\n"].concat();
    match choice {
        0 => [b"SUB ", bytes, b"\r\n"].concat(),
        1 => [b"UNSUB ", bytes, b"\r\n"].concat(),
        2 => publish(&[b"PUB ", bytes, b" 1"].concat(), b"x"),
        3 => {
            let block = [b"NATS/1.0", bytes, b"\r\n\r\n"].concat();
            publish(format!("HPUB a b {0} {0}", block.len()).as_bytes(), &block)
        }
        4 => [b"CONNECT {", bytes, b"}\r\n"].concat(),
        5 => [bytes, b"\r\n"].concat(),
        6 => {
            let calls = ["STREAM.CREATE.s", "CONSUMER.CREATE.s", "CONSUMER.MSG.NEXT.s.c", "DIRECT.GET.s"];
            let (call, body) = (calls[bytes.len() % calls.len()], [b"{", bytes, b"}"].concat());
            publish(format!("PUB $JS.API.{call} b {}", body.len()).as_bytes(), &body)
        }
        _ => bytes.into(),
    }
}

/// No client's bytes may pass for a line of the broker's.
fn check(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (line, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').unwrap() + 1);
        let words: Vec<_> = line.strip_suffix(b"\r\n").unwrap().split(|&byte| byte == b' ').collect();
        bytes = match (words[0], words.len()) {
            (b"MSG", 4 | 5) | (b"HMSG", 5 | 6) => {
                let len: usize = str::from_utf8(words[words.len() - 1]).unwrap().parse().unwrap();
                rest[len..].strip_prefix(b"\r\n").unwrap()
            }
            (b"PING" | b"PONG" | b"+OK", 1) | (b"INFO" | b"-ERR", 2..) => rest,
            _ => panic!("the broker said {}", line.escape_ascii()),
        };
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| session::run(Protocol::Nats, input, frame, check));
