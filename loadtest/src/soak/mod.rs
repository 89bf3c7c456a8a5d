//! Directs a long, light run of all protocols on one broker: first with restarts, and then without, to see what grows.
//! The clients are left to `load`, and the verdict to `flatness`.

mod broker;
mod flatness;
mod load;

use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use broker::Broker;
use load::{LOADS, Load, Stage, Tally};
use nix::sys::signal::Signal;

use crate::args::Soak;
use crate::measure::{Sample, Unit};
use crate::report::show;

const SAMPLE_EVERY: Duration = Duration::from_millis(500);
/// How many lines of progress the stretch without restarts gives.
const LINES: u32 = 12;
/// How long the broker may take to let go of connections that have closed.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(15);

pub fn run(args: &Soak) -> Result<String> {
    let dir = tempfile::Builder::new().prefix("corecast-soak-").tempdir();
    let dir = dir.context("cannot make a temporary directory; correct TMPDIR")?;
    soak(args, dir.path()).map_err(|error| anyhow!("{error:#}; the broker's logs and data are in {:?}", dir.keep()))
}

fn soak(args: &Soak, dir: &Path) -> Result<String> {
    broker::prepare(dir)?;
    let stage = Stage { broker: RwLock::new(Broker::start(args, dir, 0)?), dir };
    let (idle, is_over) = (stage.hold().process()?.descriptors()?, AtomicBool::new(false));
    let repeat = |load: &Load| {
        let mut tally = Tally::default();
        while !is_over.load(Ordering::Relaxed) {
            load.run_once(&stage, &mut tally).inspect_err(|_| is_over.store(true, Ordering::Relaxed))?;
        }
        ensure!(tally.whole_runs > 0 || stage.hold().restarts < args.restarts, "no run ended; raise --duration");
        Ok(tally)
    };
    let (samples, tallies) = thread::scope(|scope| {
        let threads = LOADS.each_ref().map(|load| scope.spawn(|| repeat(load).with_context(|| load.name())));
        let samples = direct(args, &stage, &is_over);
        is_over.store(true, Ordering::Relaxed);
        (samples, threads.map(|thread| thread.join().expect("no load panics")))
    });

    let samples = samples?;
    for (load, tally) in LOADS.iter().zip(tallies) {
        let Tally { whole_runs, cut_runs, kept } = tally?;
        let kept = if kept > 0 { format!(", {kept} acknowledged messages read back") } else { String::new() };
        eprintln!("{}: {whole_runs} whole runs, {cut_runs} cut by a restart{kept}", load.name());
    }

    let mut broker = stage.broker.into_inner().expect("no restart panics");
    let (process, start) = (broker.process()?, Instant::now());
    while process.descriptors()? > idle && start.elapsed() < RELEASE_TIMEOUT {
        thread::sleep(SAMPLE_EVERY);
    }
    let left = process.descriptors()?;
    ensure!(left <= idle + flatness::IDLE_DESCRIPTORS, "with no clients, descriptors grew from {idle} to {left}");
    broker.stop(Signal::SIGTERM)?;
    let report = flatness::judge(&samples)?;
    Ok(format!(
        "{report}descriptors with no clients: {idle}, then {left}\nThe footprint was flat, and nothing was lost.\n"
    ))
}

/// Restarts the broker again and again, and then samples it. It gives up early if a load has failed.
fn direct(args: &Soak, stage: &Stage, is_over: &AtomicBool) -> Result<Vec<Sample>> {
    let start = Instant::now();
    let pause = || {
        thread::sleep(SAMPLE_EVERY);
        !is_over.load(Ordering::Relaxed)
    };
    for (restart, signal) in (1..=args.restarts).zip([Signal::SIGKILL, Signal::SIGTERM].into_iter().cycle()) {
        while start.elapsed() < args.duration * 2 / 5 * restart / args.restarts {
            if !pause() {
                return Ok(Vec::new());
            }
        }
        let mut broker = stage.broker.write().expect("no restart panics");
        broker.stop(signal)?;
        *broker = Broker::start(args, stage.dir, restart)?;
        eprintln!("{:5} s  restarted after {signal}", start.elapsed().as_secs());
    }

    let (process, steady) = (stage.hold().process()?, Instant::now());
    let length = args.duration.saturating_sub(start.elapsed()).max(args.duration / 2);
    let (mut samples, mut lines) = (Vec::new(), 0);
    while steady.elapsed() < length && pause() {
        let (seconds, resident_bytes, descriptors) =
            (start.elapsed().as_secs_f64(), process.resident_bytes()?, process.descriptors()?);
        samples.push(Sample { seconds, resident_bytes, descriptors });
        if steady.elapsed() >= length * lines / LINES {
            eprintln!("{seconds:5.0} s  {}, {descriptors} descriptors", show(resident_bytes as f64, Unit::Bytes));
            lines += 1;
        }
    }
    Ok(samples)
}
