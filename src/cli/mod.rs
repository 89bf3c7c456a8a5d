//! The `corecast` command. This module parses the arguments and picks the subcommand, each of which has a module of its
//! own. They leave the work to the client library, the HTTP API or the broker.

mod admin;
mod bars;
mod choices;
mod connection;
mod data;
mod doctor;
mod durables;
mod exit;
mod files;
mod filter;
mod forget;
mod headers;
mod json;
mod lines;
mod manual;
mod output;
mod printer;
mod protection;
mod publish;
mod receipts;
mod replay;
mod request;
mod scheduling;
mod serve;
mod signals;
mod subscribe;
mod tail;
mod unschedule;

use std::process::ExitCode;

use clap::Parser;

/// A thread-per-core message broker for high-throughput feeds
#[derive(Parser)]
#[command(name = "corecast", version)]
enum Command {
    /// Run the broker
    Serve(serve::Args),
    /// Publish a message, or each line of stdin
    Pub(publish::Args),
    /// Cancel a message that was published with --schedule-id, and is not due yet
    Unschedule(unschedule::Args),
    /// Print the messages that match a pattern, live or from a stream's history
    Sub(subscribe::Args),
    /// Watch all that passes a pattern, queue messages too, without taking any
    Tail(tail::Args),
    /// Send a request and print the reply
    Request(request::Args),
    /// Send a file, a folder or stdin to one receiver, who may come later
    SendFile(files::SendArgs),
    /// Receive files and folders, and print the path of each
    RecvFile(files::ReceiveArgs),
    /// Print a new key for --key-file
    Keygen,
    /// List the durable subscriptions, or delete one
    Durables(durables::Args),
    /// Delete the last values that match a pattern
    Forget(forget::Args),
    /// Show the alarms, the rates and the load of a running broker
    Status(admin::status::Args),
    /// List the connections, the slowest first, or those that were closed lately
    Connections(admin::connections::Args),
    /// Close a connection
    Kick(admin::connections::KickArgs),
    /// List the queues, durable subscriptions and AMQP queues, the largest first
    Backlogs(admin::backlogs::Args),
    /// Print a backlog's waiting messages, without taking them
    Peek(admin::waiting::PeekArgs),
    /// Remove all of a backlog's waiting messages, or one
    Purge(admin::waiting::PurgeArgs),
    /// Make a message that is scheduled or backing off due now
    SendNow(admin::waiting::SendNowArgs),
    /// Add, list, change, purge or remove streams, which keep history for `sub --since`
    Stream(admin::stream::Args),
    /// Add, list, change or remove users
    User(admin::user::Args),
    /// List, set or remove policies: defaults and limits for subjects, channels and queues
    Policy(admin::policy::Args),
    /// Export or import users, policies, streams and AMQP's topology
    Definitions(admin::definitions::Args),
    /// Make a data directory that is a consistent copy of a running broker's
    Backup(admin::backup::Args),
    /// Make a key for a cluster, or show how its nodes and copies are doing
    Cluster(admin::cluster::Args),
    /// Read a stopped broker's data directory, and report what it holds and any damage
    Check(data::Location),
    /// Save all that is whole in a damaged data directory, and list the rest
    Repair(data::RepairArgs),
    /// Check that this machine suits the broker, and say what to change
    Doctor(doctor::Args),
    /// Read a password from stdin, and print its hash for --admin-hash or a definitions file
    HashPassword,
    /// Print a shell's completions
    Completions(manual::CompletionsArgs),
    /// Write a man page for each command
    ManPages(manual::PagesArgs),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Serve(args) => serve::run(args),
        Command::Pub(args) => publish::run(args),
        Command::Unschedule(args) => unschedule::run(args),
        Command::Sub(args) => subscribe::run(args),
        Command::Tail(args) => tail::run(args),
        Command::Request(args) => request::run(args),
        Command::SendFile(args) => files::send(args),
        Command::RecvFile(args) => files::receive(args),
        Command::Keygen => protection::keygen(),
        Command::Durables(args) => durables::run(args),
        Command::Forget(args) => forget::run(args),
        Command::Status(args) => admin::status::run(args),
        Command::Connections(args) => admin::connections::run(args),
        Command::Kick(args) => admin::connections::kick(args),
        Command::Backlogs(args) => admin::backlogs::run(args),
        Command::Peek(args) => admin::waiting::peek(args),
        Command::Purge(args) => admin::waiting::purge(args),
        Command::SendNow(args) => admin::waiting::send_now(args),
        Command::Stream(args) => admin::stream::run(args),
        Command::User(args) => admin::user::run(args),
        Command::Policy(args) => admin::policy::run(args),
        Command::Definitions(args) => admin::definitions::run(args),
        Command::Backup(args) => admin::backup::run(args),
        Command::Check(location) => data::check(location),
        Command::Repair(args) => data::repair(args),
        Command::Cluster(args) => admin::cluster::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::HashPassword => admin::password::print_hash(),
        Command::Completions(args) => manual::completions(args),
        Command::ManPages(args) => manual::pages(args),
    };
    result.map_or_else(|error| exit::fail(&error), |()| ExitCode::SUCCESS)
}
