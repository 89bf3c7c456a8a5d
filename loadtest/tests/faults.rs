//! A NATS server that mishandles one message must fail the run, with a line that says how.

mod common;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use common::{failure, loadtest};

const MESSAGES: usize = 20;
const LAST: usize = MESSAGES - 1;

/// Given a message's number and payload, writes whatever it likes to the subscriber.
type Deliver = fn(usize, &[u8], &TcpStream) -> io::Result<()>;

/// Starts a server for one publisher and one subscriber, and returns the arguments that measure it.
fn serve(deliver: Deliver) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let subscriber = Arc::new(Mutex::new(None));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let subscriber = subscriber.clone();
            thread::spawn(move || converse(&stream, &subscriber, deliver));
        }
    });
    format!("one-to-one --server nats://{address} --warm-up 0s --messages {MESSAGES}")
}

fn converse(mut stream: &TcpStream, subscriber: &Mutex<Option<TcpStream>>, deliver: Deliver) -> io::Result<()> {
    stream.write_all(b"INFO {\"version\":\"0\",\"max_payload\":1000}\r\n")?;
    let (mut input, mut number) = (BufReader::new(stream), 0);
    while let Some(line) = (&mut input).lines().next() {
        match line?.split(' ').collect::<Vec<_>>()[..] {
            ["PING"] => stream.write_all(b"PONG\r\n")?,
            ["SUB", ..] => *subscriber.lock().unwrap() = Some(stream.try_clone()?),
            ["PUB", _, size] => {
                let mut payload = vec![0; size.parse().unwrap()];
                input.read_exact(&mut payload)?;
                deliver(number, &payload, subscriber.lock().unwrap().as_ref().unwrap())?;
                number += 1;
            }
            _ => {}
        }
    }
    Ok(())
}

fn send(copies: usize, payload: &[u8], mut subscriber: &TcpStream) -> io::Result<()> {
    let frame = [format!("MSG a 0 {}\r\n", payload.len()).as_bytes(), payload, b"\r\n"].concat();
    subscriber.write_all(&frame.repeat(copies))
}

#[test]
fn a_faithful_server_passes() {
    let output = loadtest(&serve(|_, payload, to| send(1, payload, to)));
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(String::from_utf8(output.stdout).unwrap().contains("No message was lost"));
}

#[test]
fn a_lost_message_fails_the_run() {
    let run = serve(|number, payload, to| send(usize::from(number != 5), payload, to));
    assert!(failure(&run).contains("lost or reordered: number 6"));
}

#[test]
fn a_message_that_overtakes_one_of_another_family_fails_the_run() {
    static HELD: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    // Messages 5 and 6 change places, which keeps the order within each family.
    let run = serve(|number, payload, to| match number {
        5 => HELD.lock().unwrap().write_all(payload),
        6 => send(1, payload, to).and_then(|()| send(1, &HELD.lock().unwrap(), to)),
        _ => send(1, payload, to),
    });
    assert!(failure(&run.replace("one-to-one", "families")).contains("lost or reordered: number 6"));
}

#[test]
fn a_lost_last_message_fails_the_run() {
    let run = serve(|number, payload, to| send(usize::from(number != LAST), payload, to));
    assert!(failure(&format!("{run} --timeout 2s")).contains("lost or the server stalled: 1 of 20"));
}

#[test]
fn a_repeated_last_message_fails_the_run() {
    let run = serve(|number, payload, to| (0..=usize::from(number == LAST)).try_for_each(|_| send(1, payload, to)));
    assert!(failure(&run).contains("repeated: number 19"));
}

#[test]
fn a_shortened_message_fails_the_run() {
    assert!(failure(&serve(|_, payload, to| send(1, &payload[..100], to))).contains("wrong size"));
}

#[test]
fn an_error_from_the_server_fails_the_run() {
    assert!(failure(&serve(|_, _, mut to| to.write_all(b"-ERR 'Slow Consumer'\r\n"))).contains("'Slow Consumer'"));
}

#[test]
fn a_closed_connection_fails_the_run() {
    assert!(failure(&serve(|_, _, to| to.shutdown(Shutdown::Write).or(Ok(())))).contains("closed a connection"));
}

#[test]
fn a_server_that_never_answers_fails_the_run() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let run = format!("one-to-one --server corecast://{} --timeout 200ms", silent.local_addr().unwrap());
    assert!(failure(&run).contains("stalled"));
}
