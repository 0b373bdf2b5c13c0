//! The state of one conversation.

use super::sequence::Sequence;
use super::{Model, Reply, ReplyOptions, Tokens};
use crate::text::{Message, ReplyParser, Role};
use crate::{Error, Result};

/// What a model remembers of one conversation. Dropping it frees that memory for other chats.
///
/// Every call takes the whole conversation, and computes only what follows the part that it shares with the call
/// before. A model whose state cannot be rewound starts over, unless the new prompt extends all that it has seen.
pub struct Chat {
    /// The same as the sequence's, so that a reply can borrow the tokenizer beside the sequence.
    model: Model,
    sequence: Sequence,
}

impl Model {
    /// Starts a chat.
    ///
    /// # Errors
    /// If eight are open already.
    pub fn chat(&self) -> Result<Chat> {
        Ok(Chat { model: self.clone(), sequence: Sequence::new(self)? })
    }
}

impl Chat {
    /// The assistant's next turn.
    ///
    /// # Errors
    /// If the model has no tokenizer or template, the messages are empty, refused by the template or too long for
    /// the context, or an option is out of range.
    pub fn reply(&mut self, messages: &[Message], options: &ReplyOptions) -> Result<Reply<'_>> {
        if messages.last().is_some_and(|last| last.role == Role::User && last.content.is_empty()) {
            return Err(Error::Input("the prompt is empty".into()));
        }
        let (tokenizer, template) = (self.model.file().tokenizer()?, self.model.file().template()?);
        let prompt = template.encode(tokenizer, messages, &options.template)?;
        let parser = template.reply_parser(tokenizer, &prompt);
        Ok(Reply::new(Tokens::new(&mut self.sequence, prompt, options)?, tokenizer, parser, options.max_tokens))
    }

    /// Continues plain text, with no template.
    ///
    /// # Errors
    /// If the model has no tokenizer, the text is empty or too long for the context, or an option is out of range.
    pub fn complete(&mut self, text: &str, options: &ReplyOptions) -> Result<Reply<'_>> {
        let tokenizer = self.model.file().tokenizer()?;
        let tokens = Tokens::new(&mut self.sequence, tokenizer.encode_prompt(text), options)?;
        Ok(Reply::new(tokens, tokenizer, ReplyParser::plain(tokenizer), options.max_tokens))
    }

    /// Continues token ids. This needs no tokenizer.
    ///
    /// # Errors
    /// If there are no ids or too many for the context, or an id or an option is out of range.
    pub fn generate(&mut self, ids: &[u32], options: &ReplyOptions) -> Result<Tokens<'_>> {
        Tokens::new(&mut self.sequence, ids.to_vec(), options)
    }

    /// The ids that the model has seen.
    pub fn ids(&self) -> &[u32] {
        self.sequence.fed()
    }
}
