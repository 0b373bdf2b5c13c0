//! Cached numbers that serde can store.

use half::f16;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<[u8; 2]>", into = "Vec<[u8; 2]>")]
pub struct Halves(pub Vec<f16>);

impl From<Vec<[u8; 2]>> for Halves {
    fn from(bytes: Vec<[u8; 2]>) -> Self {
        Self(bytes.into_iter().map(f16::from_le_bytes).collect())
    }
}

impl From<Halves> for Vec<[u8; 2]> {
    fn from(halves: Halves) -> Self {
        halves.0.into_iter().map(f16::to_le_bytes).collect()
    }
}
