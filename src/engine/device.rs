//! Where a model runs.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::LoadOptions;
use crate::cpu::CpuExecutor;
use crate::executor::Executor;
use crate::graph::Graph;
use crate::{Error, Progress, Result};

/// Which device to open. It parses from `auto`, `cpu`, `gpu` or an adapter's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A hardware GPU, or else the CPU.
    #[default]
    Auto,
    /// All cores of the CPU.
    Cpu,
    /// The best adapter, even a software one. Never the CPU.
    Gpu,
    /// The adapter whose name contains this.
    Named(String),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(match name.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "gpu" => Self::Gpu,
            _ => Self::Named(name.into()),
        })
    }
}

/// An open GPU, or the CPU. Several models may share one.
#[derive(Clone)]
pub struct Device {
    fallback: Option<String>,
}

impl Device {
    /// Opens the device.
    ///
    /// # Errors
    /// If a GPU was asked for and there is none that matches.
    pub fn open(choice: &DeviceChoice) -> Result<Self> {
        let cause = "this build runs only on the CPU".to_owned();
        match choice {
            DeviceChoice::Cpu => Ok(Self { fallback: None }),
            DeviceChoice::Auto => Ok(Self { fallback: Some(cause) }),
            _ => Err(Error::NoDevice(cause)),
        }
    }

    /// Why [`DeviceChoice::Auto`] took the CPU, if it did.
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    pub(super) fn load(&self, graph: Graph, _: &LoadOptions, _: &mut dyn FnMut(Progress)) -> Result<Box<dyn Executor>> {
        Ok(Box::new(CpuExecutor::new(Arc::new(graph))))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CPU ({} threads)", rayon::current_num_threads())
    }
}
