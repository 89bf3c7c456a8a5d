//! Runs the commands other than `serve`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Broker, PATIENCE, corecast};

/// A running command. Dropping it kills it.
pub struct Tool {
    pub process: Child,
    pub stdin: Option<ChildStdin>,
    pub stdout: Receiver<String>,
    pub stderr: Receiver<String>,
}

/// How a command ended, and the lines that had not been read by then.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: Vec<String>,
    pub stderr: Vec<String>,
}

impl Tool {
    pub fn start(broker: &Broker, args: &str) -> Self {
        Self::with_reader(broker, args, usize::MAX)
    }

    /// Closes stdout after that many lines, as `head` does.
    pub fn with_reader(broker: &Broker, args: &str, lines: usize) -> Self {
        let mut command = corecast();
        command.args(args.split(' ')).env("CORECAST_URL", broker.url()).env("CORECAST_STATE_DIR", broker.state_dir());
        command.env("CORECAST_DATA_DIR", broker.data_dir()).env("CORECAST_HTTP_URL", format!("http://{}", broker.http));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stdout = read_lines(process.stdout.take().unwrap(), lines);
        let stderr = read_lines(process.stderr.take().unwrap(), usize::MAX);
        Self { stdin: process.stdin.take(), stdout, stderr, process }
    }

    pub fn subscribed(self) -> Self {
        assert_eq!(self.next_note(), "subscribed");
        self
    }

    pub fn feed(mut self, input: impl AsRef<[u8]>) -> Self {
        self.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn next_line(&self) -> String {
        self.stdout.recv_timeout(PATIENCE).unwrap()
    }

    pub fn next_note(&self) -> String {
        self.stderr.recv_timeout(PATIENCE).unwrap()
    }

    pub fn finish(mut self) -> Outcome {
        self.stdin = None;
        let (stderr, stdout) = (rest(&self.stderr), rest(&self.stdout));
        Outcome { code: self.process.wait().unwrap().code(), stdout, stderr }
    }

    /// Gives stdout, having checked for exit 0 and nothing more on stderr.
    #[track_caller]
    pub fn succeeds(self) -> Vec<String> {
        let outcome = self.finish();
        assert_eq!((outcome.code, outcome.stderr), (Some(0), vec![]));
        outcome.stdout
    }

    /// Checks for exit 1, and one line on stderr that holds `cause`.
    #[track_caller]
    pub fn fails_with(self, cause: &str) -> String {
        let mut outcome = self.finish();
        assert!(outcome.code == Some(1) && outcome.stdout.is_empty() && outcome.stderr.len() == 1, "{outcome:?}");
        assert!(outcome.stderr[0].starts_with("corecast: ") && outcome.stderr[0].contains(cause), "{outcome:?}");
        outcome.stderr.remove(0)
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// Splits at LF alone, so that a stray CR shows.
fn read_lines(pipe: impl Read + Send + 'static, most: usize) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    let lines = BufReader::new(pipe).split(b'\n').take(most).map(|line| String::from_utf8(line.unwrap()).unwrap());
    thread::spawn(move || lines.into_iter().try_for_each(|line| sender.send(line)));
    receiver
}

fn rest(lines: &Receiver<String>) -> Vec<String> {
    let next = || match lines.recv_timeout(PATIENCE) {
        Err(RecvTimeoutError::Timeout) => panic!("the command did not end"),
        line => line.ok(),
    };
    std::iter::from_fn(next).collect()
}
