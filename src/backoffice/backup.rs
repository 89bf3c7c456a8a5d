//! Streams a consistent copy of the data directory as a tar archive, while the broker serves. What goes into the copy
//! is decided by `crate::data_dir::backup`, and each partition's files are read on its owner's node by `holds`.

use std::io;
use std::ops::Range;

use anyhow::{Context, ensure};
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_lite::{future, stream};
use futures_util::future::join_all;
use tar::{EntryType, Header};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use tracing::warn;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Administrator;
use super::calls::Call;
use super::error::ApiError;
use super::holds::{
    BackupId, Claim, EndCopy, HoldError, MeasureFile, PART, Pause, RENEW_EVERY, ReadFile, ReadLog, Release, Renew,
    Resume,
};
use super::queries::Committed;
use super::query::{Query, Seat, Target};
use super::shards::DISK_PAUSE;
use super::{Office, run_blocking};
use crate::access::random_bytes;
use crate::data_dir::backup::{self, Cut, Plan};
use crate::log::Manifest;
use crate::partition::store::files;
use crate::partition::store::streams::FileId;
use crate::shard::Stopped;

const TAR_BLOCK: usize = 512;

pub fn routes() -> OpenApiRouter<Office> {
    OpenApiRouter::default().routes(routes!(download))
}

/// Download a consistent copy of the data directory.
#[utoipa::path(
    get, path = "/api/backup", operation_id = "backUp", tag = "definitions",
    responses((
        status = 200, description = "A tar archive. If the copy fails, the response breaks off.",
        content_type = "application/x-tar", body = String,
    )),
)]
async fn download(by: Administrator, State(office): State<Office>) -> Result<Response, ApiError> {
    let ((parts, mut body), (claimed, claim)) = (mpsc::channel(2), oneshot::channel());
    let (id, owners) = (BackupId(u64::from_le_bytes(random_bytes())), office.present_owners().await?);
    // The copy runs in a task of its own, so that it releases the logs even if the client goes away.
    tokio::spawn(Backup { office, id, owners, parts }.run(by, claimed));
    claim.await.map_err(|_| Stopped)??;
    let body = Body::from_stream(stream::poll_fn(move |context| body.poll_recv(context)));
    Ok(([(CONTENT_TYPE, "application/x-tar")], body).into_response())
}

struct Backup {
    office: Office,
    id: BackupId,
    /// Each partition's owner at the start. The backup fails if one that it still needs is replaced.
    owners: Vec<Target>,
    /// The parts of the response's body. An error makes the response break off, so that no client takes a part for the
    /// whole.
    parts: mpsc::Sender<io::Result<Bytes>>,
}

impl From<HoldError> for ApiError {
    fn from(error: HoldError) -> Self {
        Self::new(if error == HoldError::Busy { StatusCode::CONFLICT } else { StatusCode::SERVICE_UNAVAILABLE }, error)
    }
}

impl Backup {
    /// `claimed` is told whether the copy has started, which decides the response's status.
    async fn run(self, by: Administrator, claimed: oneshot::Sender<Result<(), ApiError>>) {
        if let Err(refusal) = self.claim().await {
            self.release().await;
            _ = claimed.send(Err(refusal));
            return;
        }
        _ = claimed.send(Ok(()));
        let renew = async {
            loop {
                sleep(RENEW_EVERY).await;
                _ = self.office.on_all(&self.without_waiting(), Renew { backup: self.id }).await;
            }
        };
        let copy = self.office.controls.while_serving(future::or(self.copy(), renew));
        let outcome = copy.await.unwrap_or_else(|stopped| Err(stopped.into()));
        self.release().await;
        match outcome {
            Ok(()) => by.audit("took a backup"),
            Err(error) => {
                warn!(by = ?by.name(), "backup failed: {error:#}");
                _ = self.parts.send(Err(io::Error::other(error))).await;
            }
        }
    }

    fn highest_boot(&self) -> u32 {
        self.owners.iter().map(|it| if let Seat::SameOwner(boot) = it.seat { boot } else { 0 }).max().unwrap_or(0)
    }

    fn without_waiting(&self) -> Vec<Target> {
        self.owners.iter().map(|owner| owner.optional()).collect()
    }

    /// Has all these owners take one step at once.
    async fn step<T, Q>(&self, owners: &[Target], step: Q) -> Result<Vec<T>, ApiError>
    where
        Q: Query<Answer = Result<T, HoldError>> + Into<Call>,
    {
        let mut asked = Vec::new();
        for &owner in owners {
            asked.push(self.office.query(owner, step.clone()));
        }
        join_all(asked).await.into_iter().map(|answer| Ok(answer??)).collect()
    }

    /// The first partition is claimed alone, so that of two backups that start together one gets all.
    async fn claim(&self) -> Result<(), ApiError> {
        let (first, others) = self.owners.split_at(1);
        self.step(first, Claim { backup: self.id }).await?;
        self.step(others, Claim { backup: self.id }).await.map(drop)
    }

    async fn release(&self) {
        _ = self.office.on_all(&self.without_waiting(), Release { backup: self.id }).await;
    }

    async fn copy(&self) -> anyhow::Result<()> {
        let ((manifests, files), disk) = (self.cut().await?, self.office.disk.clone());
        let boot = self.highest_boot();
        let Plan { logs, cuts, small_files } = run_blocking(move || backup::plan(&*disk, manifests, boot)).await??;
        self.send(self.head(&logs, EntryType::Directory, 0)?).await?;
        // The logs take turns, so that each can soon let its oldest segments go.
        let mut left = Vec::from_iter(self.owners.iter().zip(&cuts).map(|(&owner, cut)| (owner, cut, cut.numbers())));
        while !left.is_empty() {
            for (owner, cut, numbers) in &mut left {
                if let Some(number) = numbers.next() {
                    self.copy_segment(*owner, cut, number).await?;
                }
                if numbers.is_empty() {
                    self.office.query(*owner, EndCopy { backup: self.id }).await??;
                }
            }
            left.retain(|(.., numbers)| !numbers.is_empty());
        }
        if files.iter().any(|ids| !ids.is_empty()) {
            self.send(self.head(files::DIR, EntryType::Directory, 0)?).await?;
        }
        for (&owner, ids) in self.owners.iter().zip(files) {
            for id in ids {
                self.copy_stream_file(owner, id).await?;
            }
        }
        for (path, mut content) in small_files {
            self.send(self.head(&path, EntryType::Regular, content.len() as u64)?).await?;
            content.resize(content.len().next_multiple_of(TAR_BLOCK), 0);
            self.send(content).await?;
        }
        self.send(vec![0; 2 * TAR_BLOCK]).await
    }

    /// Cuts all the logs at one moment, and waits until they are committed that far. Gives each one's streams' files too.
    async fn cut(&self) -> anyhow::Result<(Vec<Manifest>, Vec<Vec<FileId>>)> {
        // No log is kept paused in order to wait for a partition that has no owner.
        let cuts = self.step(&self.without_waiting(), Pause { backup: self.id }).await?;
        self.step(&self.owners, Resume { backup: self.id }).await?;
        for (&owner, (manifest, _)) in self.owners.iter().zip(&cuts) {
            ensure!(backup::can_be_cut(manifest), HoldError::WrongPart);
            while self.office.query(owner, Committed {}).await? < manifest.synced {
                sleep(DISK_PAUSE).await;
            }
        }
        Ok(cuts.into_iter().unzip())
    }

    async fn copy_stream_file(&self, owner: Target, id: FileId) -> anyhow::Result<()> {
        let len = self.office.query(owner, MeasureFile { backup: self.id, id }).await??;
        self.copy_file(owner, &files::path_of(id), 0..len, |range| ReadFile { backup: self.id, id, range }).await
    }

    async fn copy_segment(&self, owner: Target, cut: &Cut, number: u64) -> anyhow::Result<()> {
        let (path, size) = (cut.segments.path(number), cut.segments.size);
        self.copy_file(owner, &path, number * size..(number + 1) * size, |range| ReadLog { backup: self.id, range })
            .await
    }

    /// Adds a file to the archive. `read` makes the query for a part of the positions in `whole`.
    async fn copy_file<Q: Query<Answer = Result<Vec<u8>, HoldError>> + Into<Call>>(
        &self,
        owner: Target,
        path: &str,
        whole: Range<u64>,
        read: impl Fn(Range<u64>) -> Q,
    ) -> anyhow::Result<()> {
        self.send(self.head(path, EntryType::Regular, whole.end - whole.start)?).await?;
        for from in whole.clone().step_by(PART as usize) {
            let len = PART.min(whole.end - from);
            let part = self.office.query(owner, read(from..from + len)).await??;
            ensure!(part.len() as u64 == len, HoldError::WrongPart);
            self.send(part).await?;
        }
        Ok(())
    }

    /// Makes a file's tar header. Only the owner may read the files, which have every message and the hashes of
    /// passwords.
    fn head(&self, path: &str, kind: EntryType, size: u64) -> io::Result<Vec<u8>> {
        let mut header = Header::new_ustar();
        header.set_path(path)?;
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(if kind.is_dir() { 0o700 } else { 0o600 });
        header.set_uid(rustix::process::getuid().as_raw().into());
        header.set_gid(rustix::process::getgid().as_raw().into());
        header.set_mtime(self.office.timestamp(self.office.now()) / 1000);
        header.set_cksum();
        Ok(header.as_bytes().into())
    }

    async fn send(&self, bytes: Vec<u8>) -> anyhow::Result<()> {
        self.parts.send(Ok(bytes.into())).await.ok().context("its client has gone")
    }
}
