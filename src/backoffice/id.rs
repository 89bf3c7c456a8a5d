//! Makes IDs for things that have no short name of their own, such as policies and bindings. Each route chooses what
//! goes into its IDs.

use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::IntoParams;

/// The query string of a request that names one thing by its ID.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ById {
    /// The ID that the list gives.
    pub id: String,
}

/// Hashes `parts` into an ID. The same parts give the same ID, also after a restart, and no client can make another
/// thing that has it.
pub fn id_of(parts: &[&[u8]]) -> String {
    let add = |digest: Sha256, part: &&[u8]| digest.chain_update((part.len() as u32).to_be_bytes()).chain_update(part);
    let digest = parts.iter().fold(Sha256::new(), add).finalize();
    hex::encode(&digest[..16])
}
