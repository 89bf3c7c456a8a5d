//! Runs a plan: many scenarios, each on several servers in turn. Starting the servers is left to the `compare` script,
//! and the table and the chart to `report`.

mod plan;

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use humantime::format_duration;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use plan::{Row, Side};

use crate::args::{Compare, Scenario};
use crate::measure::Process;
use crate::report::{self, Comparison};
use crate::rounds::Candidate;

const THIS_THREAD: Pid = Pid::from_raw(0);
/// A server is at rest once it has used under a tenth of a core for this long.
const REST: Duration = Duration::from_millis(50);
const MOST_RESTS: u32 = 100;

/// Runs the chosen rows, and returns the Markdown table.
pub fn run(args: &Compare) -> Result<String> {
    let rows = plan::read(&args.plan)?;
    let names: Vec<_> = rows.iter().map(|row| row.name.as_str()).collect();
    for name in &args.rows {
        ensure!(names.contains(&name.as_str()), "the plan has no row {name:?}; choose from {}", names.join(", "));
    }

    // All rows are checked first, so that a mistake in the last does not cost the minutes that the others take.
    let mut chosen = Vec::new();
    for row in rows.iter().filter(|row| args.rows.is_empty() || args.rows.contains(&row.name)) {
        let sides = sides(args, row).with_context(|| format!("row {}", row.name))?;
        chosen.extend((!sides.is_empty()).then_some((row, sides)));
    }
    ensure!(!chosen.is_empty(), "no row has its first server; give each as --server NAME=URL");
    if let Some(path) = &args.chart {
        let file = fs::File::options().append(true).create(true).open(path);
        file.with_context(|| format!("cannot write {path:?}; correct --chart"))?;
    }

    let free = sched_getaffinity(THIS_THREAD)?;
    let mut comparisons = Vec::new();
    for (row, sides) in &chosen {
        if let Some(core) = args.core {
            let mut only = CpuSet::new();
            only.set(core)
                .and_then(|()| sched_setaffinity(THIS_THREAD, if row.unpinned { &free } else { &only }))
                .with_context(|| format!("cannot run on core {core}; correct --core"))?;
        }
        let result = measure(row, sides, args.rounds).with_context(|| format!("row {}", row.name));
        if result.is_err() && !comparisons.is_empty() {
            print!("{}", report::markdown(&comparisons));
        }
        comparisons.push(result?);
        write_chart(args, &comparisons)?;
    }
    let (table, duration) = (report::markdown(&comparisons), format_duration(args.duration));
    Ok(format!(
        "{table}\nMedians of {} round(s) of {duration}; ± is half the range. ≥ marks a rate that the load generator limited.\n",
        args.rounds
    ))
}

fn write_chart(args: &Compare, comparisons: &[Comparison]) -> Result<()> {
    let Some(path) = &args.chart else { return Ok(()) };
    fs::write(path, report::chart(comparisons)).with_context(|| format!("cannot write {path:?}; correct --chart"))
}

/// Returns the label and the scenario of each side whose server is given, or none if the first side's is not.
fn sides(args: &Compare, row: &Row) -> Result<Vec<(String, Scenario)>> {
    let (duration, warm_up) = (args.duration.as_nanos(), args.warm_up.as_nanos());
    let timing = format!("--rounds {} --duration {duration}ns --warm-up {warm_up}ns", args.rounds);
    let mut sides = Vec::new();
    let url_of = |server: &String| args.servers.iter().rfind(|(name, _)| name == server).map(|(_, url)| url.as_str());
    for (index, Side { server, subscriber_server, label, with }) in row.sides.iter().enumerate() {
        let Some(url) = url_of(server) else {
            eprintln!("row {}: leaving out {server}, which no --server names", row.name);
            if index == 0 { break } else { continue }
        };
        let mut servers = vec!["--server", url];
        if let Some(name) = subscriber_server {
            let url =
                url_of(name).with_context(|| format!("the subscribers have no server; give --server {name}=URL"))?;
            servers.extend(["--subscriber-server", url]);
        }
        let words = [&row.run, with, &timing].into_iter().flat_map(|line| line.split_whitespace());
        let scenario = Scenario::from_words(words.chain(servers))?;
        ensure!(scenario.common().servers.len() == 1, "a row's servers are its sides; take --server out of it");
        scenario.check()?;
        sides.push((label.as_ref().unwrap_or(server).clone(), scenario));
    }
    Ok(sides)
}

fn measure(row: &Row, sides: &[(String, Scenario)], rounds: u32) -> Result<Comparison> {
    let mut candidates = Vec::new();
    for (_, scenario) in sides {
        candidates.extend(Candidate::all_of(scenario)?);
    }
    for _ in 0..rounds {
        for candidate in &mut candidates {
            candidate.take_turn()?;
            candidate.server.process.iter().try_for_each(await_rest)?;
        }
    }
    let sides = sides.iter().zip(candidates).map(|((label, _), candidate)| (label.clone(), candidate.rounds));
    Comparison::new(&row.title, &row.figures, sides)
}

/// Waits until a server is idle. The servers share a core, so what one clears up after its turn would count against the
/// next.
fn await_rest(server: &Process) -> Result<()> {
    for _ in 0..MOST_RESTS {
        let before = server.cpu_time()?;
        thread::sleep(REST);
        if server.cpu_time()? - before < REST / 10 {
            break;
        }
    }
    Ok(())
}
