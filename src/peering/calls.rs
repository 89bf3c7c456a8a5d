//! Carries requests and their answers between the control threads of two nodes, over connections that are kept for the
//! next call. What they mean is left to the caller and the handler.
//!
//! A request or an answer is a length `u32` and that many bytes. While the handler works, its node sends the length
//! [`WORKING`] now and then, so that the caller can tell a slow answer from a node that has stopped.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::connection::Connection;
use super::greeting::Problem;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;
type Handler = Box<dyn Fn(Vec<u8>) -> BoxFuture<'static, Vec<u8>> + Send + Sync>;

/// The largest request or answer, which has room for the largest message.
pub const MAX_CALL_BYTES: usize = 80 * 1024 * 1024;
const WORKING: u32 = u32::MAX;
/// It is sent in place of an answer that is too large.
const TOO_LARGE: u32 = u32::MAX - 1;
/// How many connections this node makes to each other one. Further calls wait for their turn.
const MAX_TO_EACH: usize = 8;
const MAX_ANSWERED: usize = MAX_TO_EACH * crate::catalog::MAX_NODES;
/// How long a call may take in all.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A caller reuses a connection for this long. The other end keeps it longer, so it is never closed under a request.
const KEEP_FOR: Duration = Duration::from_secs(30);

pub struct Calls {
    /// How long a node may be silent while it works on a call.
    patience: Duration,
    handler: OnceLock<Handler>,
    answered: Arc<Semaphore>,
    pools: Mutex<BTreeMap<String, Arc<Pool>>>,
}

/// The connections to one node.
struct Pool {
    turns: Semaphore,
    /// Each has the time of its last use.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Pool {
    async fn take(&self) -> Option<Connection> {
        loop {
            let (mut connection, used) = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop()?;
            // A request is never sent twice, so a connection that a restart has closed must be found before it is used.
            if used.elapsed() < KEEP_FOR
                && futures_lite::future::poll_once(connection.stream().read_u8()).await.is_none()
            {
                return Some(connection);
            }
        }
    }
}

impl Calls {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            handler: OnceLock::new(),
            answered: Arc::new(Semaphore::new(MAX_ANSWERED)),
            pools: Mutex::default(),
        }
    }

    pub fn set_handler(&self, handler: Handler) {
        _ = self.handler.set(handler);
    }

    /// Closes the idle connections to all other nodes than these.
    pub fn keep_only(&self, is_kept: impl Fn(&str) -> bool) {
        self.pools.lock().unwrap_or_else(PoisonError::into_inner).retain(|address, _| is_kept(address));
    }

    pub async fn call_self(&self, request: Vec<u8>) -> Result<Vec<u8>, Problem> {
        let handler = self.handler.get().ok_or(Problem::NotReady)?;
        timeout(TIMEOUT, handler(request)).await.map_err(|_| Problem::too_slow())
    }

    /// Calls the node at `address`. `dial` is awaited only if no connection to it is idle.
    pub async fn call(
        &self,
        address: &str,
        request: Vec<u8>,
        dial: impl Future<Output = Result<Connection, Problem>>,
    ) -> Result<Vec<u8>, Problem> {
        if request.len() > MAX_CALL_BYTES {
            return Err(Problem::TooLarge);
        }
        let new = || Arc::new(Pool { turns: Semaphore::new(MAX_TO_EACH), idle: Mutex::default() });
        let pool =
            self.pools.lock().unwrap_or_else(PoisonError::into_inner).entry(address.into()).or_insert_with(new).clone();
        let call = async {
            let _turn = pool.turns.acquire().await;
            let mut connection = match pool.take().await {
                Some(connection) => connection,
                None => dial.await?,
            };
            let answer = ask(connection.stream(), &request, self.patience).await?;
            pool.idle.lock().unwrap_or_else(PoisonError::into_inner).push((connection, Instant::now()));
            Ok(answer)
        };
        timeout(TIMEOUT, call).await.unwrap_or_else(|_| Err(Problem::too_slow()))
    }

    /// Gives the right to answer on one more connection, if there is a handler and room.
    pub fn admit(&self) -> Option<OwnedSemaphorePermit> {
        self.handler.get().and_then(|_| self.answered.clone().try_acquire_owned().ok())
    }

    /// Answers the calls on a connection until it ends.
    pub async fn answer(&self, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<(), Problem> {
        let handler = self.handler.get().ok_or(Problem::NotReady)?;
        loop {
            let len = timeout(KEEP_FOR + TIMEOUT, stream.read_u32_le()).await.map_err(|_| Problem::too_slow())??;
            let call = async {
                let mut work = handler(read(stream, len).await?);
                let answer = loop {
                    tokio::select! {
                        answer = &mut work => break answer,
                        () = sleep(self.patience / 4) => write(stream, WORKING, &[]).await?,
                    }
                };
                match answer.len() {
                    len @ ..=MAX_CALL_BYTES => write(stream, len as u32, &answer).await,
                    _ => write(stream, TOO_LARGE, &[]).await,
                }
            };
            timeout(TIMEOUT, call).await.map_err(|_| Problem::too_slow())??;
        }
    }
}

async fn ask(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    request: &[u8],
    patience: Duration,
) -> Result<Vec<u8>, Problem> {
    write(stream, request.len() as u32, request).await?;
    loop {
        match timeout(patience, stream.read_u32_le()).await.map_err(|_| Problem::too_slow())?? {
            WORKING => {}
            len => return read(stream, len).await,
        }
    }
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), len: u32, bytes: &[u8]) -> Result<(), Problem> {
    stream.write_u32_le(len).await?;
    stream.write_all(bytes).await?;
    Ok(stream.flush().await?)
}

async fn read(stream: &mut (impl AsyncRead + Unpin), len: u32) -> Result<Vec<u8>, Problem> {
    let mut bytes = vec![0; Some(len as usize).filter(|&len| len <= MAX_CALL_BYTES).ok_or(Problem::TooLarge)?];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_slow_answer_is_waited_for_and_a_silent_node_is_not() {
        let patience = Duration::from_millis(400);
        let (calls, (mut near, mut far)) = (Calls::new(patience), tokio::io::duplex(64));
        calls.set_handler(Box::new(move |request| {
            Box::pin(async move {
                sleep(patience * u32::from(request[0])).await;
                request.repeat(100)
            })
        }));
        let both = async { [ask(&mut near, &[2], patience).await, ask(&mut near, &[0], patience).await] };
        tokio::select! {
            answers = both => assert_eq!(answers, [Ok(vec![2; 100]), Ok(vec![0; 100])]),
            ended = calls.answer(&mut far) => panic!("{ended:?}"),
        }
        assert_eq!(ask(&mut near, &[0], patience).await, Err(Problem::too_slow()));
    }
}
