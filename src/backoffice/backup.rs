//! Streams a consistent copy of the data directory as a tar archive, while the broker serves. What goes into the copy
//! is decided by `crate::data_dir::backup`.

use std::io;

use anyhow::{Context, ensure};
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_lite::stream;
use tar::{EntryType, Header};
use tokio::sync::{OwnedMutexGuard, mpsc};
use tracing::warn;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::auth::Administrator;
use super::error::ApiError;
use super::shards::DISK_PAUSE;
use super::{Office, run_blocking};
use crate::data_dir::backup::{self, Cut, Plan};
use crate::log::{Disk, Manifest};
use crate::partition::store::files;
use crate::partition::store::streams::FileId;
use crate::placement::ShardId;
use crate::shard::Stopped;

const PART: u64 = 1024 * 1024;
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
    let busy = |_| ApiError::new(StatusCode::CONFLICT, "another backup is being taken; try again once it has ended");
    let (lock, (parts, mut body)) = (office.backup_lock.clone().try_lock_owned().map_err(busy)?, mpsc::channel(2));
    // The copy runs in a task of its own, so that it releases the logs even if the client goes away.
    tokio::spawn(Backup { office, parts, _lock: lock }.run(by));
    let body = Body::from_stream(stream::poll_fn(move |context| body.poll_recv(context)));
    Ok(([(CONTENT_TYPE, "application/x-tar")], body).into_response())
}

struct Backup {
    office: Office,
    /// The parts of the response's body. An error makes the response break off, so that no client takes a part for the
    /// whole.
    parts: mpsc::Sender<io::Result<Bytes>>,
    _lock: OwnedMutexGuard<()>,
}

impl Backup {
    async fn run(self, by: Administrator) {
        let outcome =
            self.office.controls.while_serving(self.copy()).await.unwrap_or_else(|stopped| Err(stopped.into()));
        _ = self.office.on_all(|it| it.admin().partition().end_backup()).await;
        match outcome {
            Ok(()) => by.audit("took a backup"),
            Err(error) => {
                warn!(by = ?by.name(), "backup failed: {error:#}");
                _ = self.parts.send(Err(io::Error::other(error))).await;
            }
        }
    }

    async fn copy(&self) -> anyhow::Result<()> {
        let ((manifests, files), disk) = (self.cut().await?, self.office.disk.clone());
        let boot = self.office.look(|broker| broker.store().boot()).await?;
        let Plan { logs, cuts, small_files } = run_blocking(move || backup::plan(&*disk, manifests, boot)).await??;
        self.send(self.head(&logs, EntryType::Directory, 0)?).await?;
        // The logs take turns, so that each can soon let its oldest segments go.
        let mut left =
            Vec::from_iter(self.office.controls.shards().zip(&cuts).map(|(it, cut)| (it, cut, cut.numbers())));
        while !left.is_empty() {
            for (shard, cut, numbers) in &mut left {
                if let Some(number) = numbers.next() {
                    self.copy_segment(*shard, cut, number).await?;
                }
                if numbers.is_empty() {
                    self.office.controls.run(*shard, |it| it.admin().partition().log().end_copy()).await?;
                }
            }
            left.retain(|(.., numbers)| !numbers.is_empty());
        }
        if !files.is_empty() {
            self.send(self.head(files::DIR, EntryType::Directory, 0)?).await?;
        }
        for id in files {
            self.copy_stream_file(files::path_of(id)).await?;
        }
        for (path, mut content) in small_files {
            self.send(self.head(&path, EntryType::Regular, content.len() as u64)?).await?;
            content.resize(content.len().next_multiple_of(TAR_BLOCK), 0);
            self.send(content).await?;
        }
        self.send(vec![0; 2 * TAR_BLOCK]).await
    }

    /// Cuts all the logs at one moment, and waits until they are committed that far. Gives the streams' files too.
    async fn cut(&self) -> Result<(Vec<Manifest>, Vec<FileId>), Stopped> {
        let (manifests, files): (Vec<_>, Vec<_>) =
            self.office.on_all(|it| it.admin().partition().start_backup()).await?.into_iter().unzip();
        self.office.on_all(|it| it.admin().partition().log().unpause()).await?;
        for (shard, manifest) in self.office.controls.shards().zip(&manifests) {
            while self.office.controls.run(shard, |it| it.admin().partition().log().committed()).await?
                < manifest.synced
            {
                tokio::time::sleep(DISK_PAUSE).await;
            }
        }
        Ok((manifests, files.concat()))
    }

    async fn copy_stream_file(&self, path: String) -> anyhow::Result<()> {
        let gone = "a stream's file could not be read, which a full disk may have needed the room of";
        let (disk, name) = (self.office.disk.clone(), path.clone());
        let len = run_blocking(move || disk.attempt("read", &name, Disk::len)).await?.context(gone)?;
        self.send(self.head(&path, EntryType::Regular, len)?).await?;
        for from in (0..len).step_by(PART as usize) {
            let (disk, path) = (self.office.disk.clone(), path.clone());
            let part = run_blocking(move || backup::read_part(&*disk, &path, from..len.min(from + PART))).await?;
            self.send(part.context(gone)?).await?;
        }
        Ok(())
    }

    async fn copy_segment(&self, shard: ShardId, cut: &Cut, number: u64) -> anyhow::Result<()> {
        let size = cut.segments.size;
        self.send(self.head(&cut.segments.path(number), EntryType::Regular, size)?).await?;
        for from in (number * size..(number + 1) * size).step_by(PART as usize) {
            let (cut, disk, to) = (cut.clone(), self.office.disk.clone(), from + PART.min(size));
            let part = run_blocking(move || cut.read(&*disk, from..to)).await?;
            let was_kept =
                self.office.controls.run(shard, move |it| it.admin().partition().log().advance_copy(to)).await?;
            ensure!(was_kept, "the disk is full, and has needed room that the backup held; free some, and try again");
            self.send(part?).await?;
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
