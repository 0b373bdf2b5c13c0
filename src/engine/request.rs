//! Checks and prepares a call on the caller's thread, so that the worker has only windows to run.

use std::time::Instant;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::chat::ChatId;
use super::reply::Outlet;
use super::{Model, ModelFile, Reply, ReplyOptions, ToolChoice};
use crate::executor::Sampling;
use crate::text::{ChatOptions, Message, Role};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(super) enum Prompt<'a> {
    Messages(&'a [Message]),
    Text(&'a str),
    TextIds(&'a [u32]),
    Ids(&'a [u32]),
}

/// What the generated tokens are read as.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Turn,
    Text,
    Ids,
}

pub(super) struct Request {
    pub chat: Option<ChatId>,
    pub prompt: Vec<u32>,
    pub form: Form,
    pub options: ReplyOptions,
    pub sampling: Sampling,
    pub grammar: Option<Grammar>,
    /// The most tokens of reasoning.
    pub budget: Option<usize>,
    pub outlet: Outlet,
    pub made: Instant,
}

pub(super) struct Grammar {
    pub matcher: Matcher,
    /// Whether it describes the whole reply, markup included, or only the answer.
    pub is_whole: bool,
    /// The tokens that the matcher allows now, if they were worked out ahead.
    pub mask: Option<SimpleVob>,
}

impl Prompt<'_> {
    pub fn ids(self, file: &ModelFile, options: &ReplyOptions) -> Result<Vec<u32>> {
        match self {
            Self::Messages(messages) => file.template()?.encode(file.tokenizer()?, messages, &options.for_template()),
            Self::Text(text) => Ok(file.tokenizer()?.encode_prompt(text)),
            Self::TextIds(ids) => file.tokenizer().map(|_| ids.to_vec()),
            Self::Ids(ids) => Ok(ids.to_vec()),
        }
    }
}

impl Model {
    pub(super) fn start(&self, chat: Option<ChatId>, prompt: Prompt, options: &ReplyOptions) -> Result<Reply> {
        let (reply, request) = self.request(chat, prompt, options)?;
        self.worker().post(|scheduler| scheduler.enqueue(request));
        Ok(reply)
    }

    pub(super) fn request(
        &self,
        chat: Option<ChatId>,
        prompt: Prompt,
        options: &ReplyOptions,
    ) -> Result<(Reply, Request)> {
        let (file, made) = (self.file(), Instant::now());
        let sampling = options.sampling(&file.gguf)?;
        self.check_range(options.logit_bias.iter().map(|&(id, _)| id))?;
        let form = match prompt {
            Prompt::Messages([.., last]) if last.role == Role::User && last.content.is_empty() => {
                return Err(Error::Input("the prompt is empty".into()));
            }
            Prompt::Messages(_) => Form::Turn,
            Prompt::Text(_) | Prompt::TextIds(_) => Form::Text,
            Prompt::Ids(_) => Form::Ids,
        };
        if form == Form::Ids && (options.schema.is_some() || !options.stop.is_empty()) {
            return Err(Error::Input("a schema or a stop string needs a reply in text".into()));
        }
        let prompt = prompt.ids(file, options)?;
        self.check_ids(&prompt)?;
        let budget = if form == Form::Turn { options.thinking().budget(file.template()?.takes_effort) } else { None };
        let grammar = grammar(file, form, options)?;
        let (reply, outlet) = Reply::new(self);
        Ok((reply, Request { chat, prompt, form, options: options.clone(), sampling, grammar, budget, outlet, made }))
    }
}

fn grammar(file: &ModelFile, form: Form, options: &ReplyOptions) -> Result<Option<Grammar>> {
    if form != Form::Turn || !options.tool_choice.is_forced() {
        let answer = |schema| Ok(Grammar { matcher: file.grammars()?.json(schema)?, is_whole: false, mask: None });
        return options.schema.as_ref().map(answer).transpose();
    }
    let ChatOptions { tools, .. } = &options.template;
    let tools: Vec<_> = match &options.tool_choice {
        ToolChoice::Named(name) => tools.iter().filter(|tool| tool["function"]["name"] == **name).collect(),
        _ => tools.iter().collect(),
    };
    if tools.is_empty() {
        return Err(Error::Input("the tool choice asks for a tool that is not on offer".into()));
    }
    Ok(Some(Grammar {
        matcher: file.grammars()?.call(file.tokenizer()?, file.template()?, &tools)?,
        is_whole: true,
        mask: None,
    }))
}
