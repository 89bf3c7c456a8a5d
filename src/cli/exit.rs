//! Reports a failed command as one line, and picks an exit status that tells a supervisor whether a restart can help.
//! The commands word their own errors.

use std::error::Error;
use std::process::ExitCode;

use anyhow::Result;

use crate::data_dir::DataDirError;
use crate::log::DiskError;
use crate::shard::{FATAL_TARGET, StartError};

/// The exit statuses for failures that a restart will not mend. The numbers are those of `sysexits.h`, and the units in
/// `deploy/` list them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The data is damaged, or from a later release.
    Data = 65,
    /// The kernel will not give the broker the io_uring that it needs.
    Kernel = 69,
    Settings = 78,
}

#[derive(Debug, thiserror::Error)]
#[error("{1:#}")]
struct Marked(Status, anyhow::Error);

/// Attaches an exit status to an error whose type does not tell it.
pub trait WithStatus {
    fn with_status(self, status: Status) -> Self;
}

impl<T> WithStatus for Result<T> {
    fn with_status(self, status: Status) -> Self {
        self.map_err(|error| Marked(status, error).into())
    }
}

pub fn fail(error: &anyhow::Error) -> ExitCode {
    if tracing::dispatcher::has_been_set() {
        tracing::error!(target: FATAL_TARGET, "{error:#}");
    } else {
        eprintln!("corecast: {error:#}");
    }
    error.chain().find_map(status).map_or(ExitCode::FAILURE, |status| ExitCode::from(status as u8))
}

fn status(cause: &(dyn Error + 'static)) -> Option<Status> {
    use DataDirError::{Disk, Newer, NotMoved, OfCluster, TooLargeToCopy, TooWide, UnfinishedBackup, WornOut};
    if let Some(StartError::Blocked(_) | StartError::TooOld(_)) = cause.downcast_ref() {
        return Some(Status::Kernel);
    }
    match cause.downcast_ref() {
        Some(Newer(..) | WornOut(_) | Disk(DiskError::Damaged(_)) | NotMoved(DiskError::Damaged(_))) => {
            Some(Status::Data)
        }
        Some(UnfinishedBackup(_)) => Some(Status::Data),
        // Each restart would copy the data until the disk is full again.
        Some(NotMoved(_)) => Some(Status::Settings),
        Some(OfCluster(..) | TooLargeToCopy(_) | TooWide { .. }) => Some(Status::Settings),
        _ => cause.downcast_ref().map(|Marked(status, _)| *status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_restart_cannot_mend_has_a_status_of_its_own() {
        let denied = || std::io::ErrorKind::PermissionDenied.into();
        assert_eq!(status(&StartError::Blocked(denied())), Some(Status::Kernel));
        // The rings of a process that has just died count against the limit for a moment.
        assert_eq!(status(&StartError::Memlock), None);
        let failed = DiskError::Io { action: "read", path: "state".into(), cause: denied() };
        assert_eq!(status(&DataDirError::Disk(failed)), None);
    }

    #[test]
    fn the_units_do_not_restart_after_any_of_them() {
        let [data, kernel, settings] = [Status::Data, Status::Kernel, Status::Settings].map(|it| it as u8);
        for unit in [include_str!("../../deploy/corecast.service"), include_str!("../../deploy/corecast@.service")] {
            assert!(unit.contains(&format!("\nRestartPreventExitStatus=2 {data} {kernel} {settings}\n")));
        }
    }
}
