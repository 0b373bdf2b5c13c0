//! Runs a graph on a GPU.
//!
//! `launch` lowers a graph to a `plan` of kernel launches, which needs no device. `program` compiles a plan
//! and binds it to `memory`, and the `executor` feeds it windows.

mod bandwidth;
mod cap;
mod check;
mod commands;
mod device;
mod executor;
mod inputs;
mod launch;
mod memory;
mod pace;
mod plan;
mod profile;
mod program;
mod record;
mod router;
mod shader;
#[cfg(any(test, fuzzing))]
mod sizes;
mod snapshots;
mod streaming;
mod submitter;
#[cfg(test)]
mod tests;
mod tiles;
mod tune;

pub use check::{CheckReport, Finding, KernelSpeed, Outcome, check};
pub use device::{AdapterInfo, Choice, Gpu};
pub use executor::{GpuExecutor, Settings};
pub use memory::{Memory, Pool, Room, StateSize, Store};
pub use program::Kernels;
pub use router::Router;
#[cfg(any(test, fuzzing))]
pub(crate) use sizes::assert_can_be_planned;
pub use tiles::{Site, Tile, Tiles};
pub use tune::{Tuned, random_window, tune};
