//! States on disk: the files of [`Chat::save`], and the prompt cache.

pub(crate) mod file;
mod folder;

use std::path::Path;

use super::Chat;
use crate::{Error, Result};
pub(super) use file::{Origin, State, hash_keys};
pub(super) use folder::Folder;

impl Chat {
    /// Writes the state that the chat's latest reply left, replacing the file in one step. Only the user can read it.
    ///
    /// The file has the conversation's token ids, but the app keeps its messages.
    ///
    /// # Errors
    /// If the model holds no state for this chat, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let id = self.id;
        let (origin, states) =
            self.model.worker().call(move |scheduler| Ok((scheduler.origin(), scheduler.export(id)?)))?;
        if states.is_empty() {
            return Err(Error::Input("the model holds no state for this chat".into()));
        }
        file::write(path.as_ref(), origin, &states)
    }

    /// Takes on the state in a file, so that a reply to the same conversation computes only what is new.
    ///
    /// # Errors
    /// If the file cannot be read, is damaged, or is from another model, kind of device or version of the format.
    pub fn restore(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (id, worker) = (self.id, self.model.worker());
        let states = file::read(path.as_ref(), worker.call(|scheduler| Ok(scheduler.origin()))?)?;
        worker.call(move |scheduler| states.into_iter().try_for_each(|state| scheduler.import(state, Some(id))))
    }
}
