//! What the ports have in common that the control thread serves itself: the one for HTTP, and the one for other nodes.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpListener;

use super::acceptor::bind_socket;
use super::host::StartError;

/// `flag` is the option that would change `address`, for the error message.
pub fn bind(address: &str, flag: &'static str) -> Result<(TcpListener, SocketAddr), StartError> {
    let (socket, bound) = bind_socket(address, flag)?;
    let listener = socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket.into()));
    Ok((listener.map_err(|cause| StartError::Listen { address: address.into(), flag, cause })?, bound))
}

/// Returns the index of the oldest connection from the source that has the most.
pub fn oldest_of_busiest(mut sources: impl Iterator<Item = IpAddr> + Clone) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    sources.clone().for_each(|source| *counts.entry(source).or_default() += 1);
    let most = counts.values().max();
    sources.position(|source| counts.get(&source) == most).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_with_the_most_connections_loses_its_oldest() {
        let place = |sources: &[u8]| oldest_of_busiest(sources.iter().map(|&last| IpAddr::from([127, 0, 0, last])));
        assert_eq!([place(&[1, 2, 3, 2]), place(&[1, 2, 3]), place(&[1, 2, 1, 3, 3, 3])], [1, 0, 3]);
    }
}
