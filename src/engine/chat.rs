//! The ways to ask for a reply.

use std::sync::atomic::{AtomicU64, Ordering};

use super::request::Prompt;
use super::{Model, Reply, ReplyOptions};
use crate::Result;
use crate::text::Message;

/// What a model remembers of one conversation. Dropping it frees that memory.
///
/// Every call takes the whole conversation, and computes only what follows the longest start of it whose state
/// the model still holds, for this chat or any other.
pub struct Chat {
    pub(super) model: Model,
    pub(super) id: ChatId,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct ChatId(u64);

impl Model {
    /// Starts a chat. Any number may be open: eight generate at once, and the others wait their turn.
    pub fn chat(&self) -> Chat {
        static CHATS: AtomicU64 = AtomicU64::new(0);
        Chat { model: self.clone(), id: ChatId(CHATS.fetch_add(1, Ordering::Relaxed)) }
    }

    /// As [`Chat::reply`], for a server that cannot tell its conversations apart. The state stays until newer ones
    /// need its memory, or until [`forget`](Self::forget).
    ///
    /// # Errors
    /// As for [`Chat::reply`].
    pub fn reply(&self, messages: &[Message], options: &ReplyOptions) -> Result<Reply> {
        self.start(None, Prompt::Messages(messages), options)
    }

    /// As [`Chat::complete`], keeping the state as [`reply`](Self::reply) does.
    ///
    /// # Errors
    /// As for [`Chat::complete`].
    pub fn complete(&self, text: &str, options: &ReplyOptions) -> Result<Reply> {
        self.start(None, Prompt::Text(text), options)
    }

    /// As [`complete`](Self::complete), for a text that is already token ids.
    ///
    /// # Errors
    /// As for [`Chat::complete`], or if an id is out of range.
    pub fn complete_ids(&self, ids: &[u32], options: &ReplyOptions) -> Result<Reply> {
        self.start(None, Prompt::TextIds(ids), options)
    }

    /// The tokens in the prompt that [`reply`](Self::reply) would read, whether or not they fit the context.
    ///
    /// # Errors
    /// If the model has no tokenizer or template, or the template refuses the messages.
    pub fn count_tokens(&self, messages: &[Message], options: &ReplyOptions) -> Result<usize> {
        Ok(Prompt::Messages(messages).ids(self.file(), options)?.len())
    }
}

impl Chat {
    /// The assistant's next turn. This returns once the prompt is tokenized and any schema is compiled.
    ///
    /// # Errors
    /// If the model has no tokenizer or template, the messages are empty, refused by the template or too long for
    /// the context, or an option is out of range.
    pub fn reply(&mut self, messages: &[Message], options: &ReplyOptions) -> Result<Reply> {
        self.model.start(Some(self.id), Prompt::Messages(messages), options)
    }

    /// Continues plain text, with no template.
    ///
    /// # Errors
    /// If the model has no tokenizer, the text is empty or too long for the context, or an option is out of range.
    pub fn complete(&mut self, text: &str, options: &ReplyOptions) -> Result<Reply> {
        self.model.start(Some(self.id), Prompt::Text(text), options)
    }

    /// Continues token ids with [`Event::Token`](crate::Event::Token)s, paying no heed to end tokens. This gives
    /// no text, and needs no tokenizer.
    ///
    /// # Errors
    /// If there are no ids or too many for the context, or an id or an option is out of range.
    pub fn generate(&mut self, ids: &[u32], options: &ReplyOptions) -> Result<Reply> {
        self.model.start(Some(self.id), Prompt::Ids(ids), options)
    }
}

impl Drop for Chat {
    fn drop(&mut self) {
        let id = self.id;
        self.model.worker().post(move |scheduler| scheduler.close(id));
    }
}
