//! The notify protocol, with the test in systemd's place.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;
use std::time::Duration;
use std::{fs, io, ptr};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{Broker, PATIENCE, corecast, without_settings};

const WATCHDOG: Duration = Duration::from_millis(200);
const FED: &str = "WATCHDOG=1\n";

struct Supervised {
    broker: Broker,
    socket: UnixDatagram,
    _dir: TempDir,
}

impl Supervised {
    /// The watchdog is meant for the process `pid`, where `$$` is the broker.
    fn start(shards: usize, pid: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let socket = UnixDatagram::bind(dir.path().join("notify")).unwrap();
        let mut shell = without_settings(Command::new("sh"));
        shell.args(["-c", &format!("WATCHDOG_PID={pid} exec \"$@\""), "sh", env!("CARGO_BIN_EXE_corecast")]);
        shell.env("NOTIFY_SOCKET", dir.path().join("notify")).env("WATCHDOG_USEC", WATCHDOG.as_micros().to_string());
        let it = Self { broker: Broker::with_command(shards, "log_level = 'error'", shell), socket, _dir: dir };
        assert_eq!(it.next(), "READY=1\n");
        it
    }

    fn within(&self, time: Duration) -> Option<String> {
        let mut notice = [0; 256];
        self.socket.set_read_timeout(Some(time)).unwrap();
        self.socket.recv(&mut notice).ok().map(|len| String::from_utf8_lossy(&notice[..len]).into())
    }

    fn next(&self) -> String {
        self.within(PATIENCE).expect("no notice came")
    }

    /// The threads with this name.
    fn threads(&self, name: &str) -> Vec<i32> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.broker.pid())).unwrap().map(Result::unwrap);
        let named = tasks.filter(|task| fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim() == name));
        named.map(|task| task.file_name().to_str().unwrap().parse().unwrap()).collect()
    }
}

/// One thread of a child process, held still as by a debugger. A signal would stop them all.
struct Frozen(i32);

#[allow(unsafe_code)]
impl Frozen {
    fn new(thread: i32) -> Self {
        let none = ptr::null_mut::<libc::c_void>();
        // SAFETY: none of these calls is given any memory.
        let is_held = unsafe {
            libc::ptrace(libc::PTRACE_SEIZE, thread, none, none) == 0
                && libc::ptrace(libc::PTRACE_INTERRUPT, thread, none, none) == 0
                && libc::waitpid(thread, ptr::null_mut(), libc::__WALL) == thread
        };
        assert!(is_held, "cannot stop a thread: {}", io::Error::last_os_error());
        Self(thread)
    }
}

#[allow(unsafe_code)]
impl Drop for Frozen {
    fn drop(&mut self) {
        let none = ptr::null_mut::<libc::c_void>();
        // SAFETY: it is given no memory.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, none, none) };
    }
}

#[test]
fn systemd_hears_of_the_start_each_reload_and_the_stop_and_nothing_of_a_watchdog_that_is_not_ours() {
    let mut it = Supervised::start(1, "1");
    for config in ["", "no_such_key = 1"] {
        it.broker.reconfigure(1, config);
        it.broker.signal(Signal::HUP);
        assert!(it.next().starts_with("RELOADING=1\nMONOTONIC_USEC="));
        assert_eq!(it.next(), "READY=1\n");
    }
    assert_eq!(it.within(WATCHDOG), None);
    it.broker.signal(Signal::TERM);
    assert_eq!(it.next(), "STOPPING=1\n");
}

#[test]
fn a_socket_in_the_abstract_namespace_is_notified() {
    let name = format!("corecast-test-{}", fastrand::u64(..));
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let mut command = corecast();
    command.env("NOTIFY_SOCKET", format!("@{name}"));
    let it = Supervised { broker: Broker::with_command(1, "", command), socket, _dir: TempDir::new().unwrap() };
    assert_eq!(it.next(), "READY=1\n");
}

#[test]
fn the_watchdog_goes_hungry_for_as_long_as_any_one_shard_is_stuck() {
    let it = Supervised::start(2, "$$");
    for shard in ["shard-0", "shard-1"] {
        assert_eq!([it.next(), it.next(), it.next()], [FED; 3]);
        let frozen = Vec::from_iter(it.threads(shard).into_iter().map(Frozen::new));
        // The socket may hold feeds from before.
        assert!((0..50).any(|_| it.within(5 * WATCHDOG).is_none()), "it is still fed");
        drop(frozen);
        assert_eq!(it.next(), FED);
    }
}
