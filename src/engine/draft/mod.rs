//! Guesses at the next tokens, which a window then checks.
//!
//! A token is a function of the tokens before it and the seed. So a guess is kept only if it is the very token
//! that was sampled, and drafts cannot change a reply.

mod lookup;
mod pace;
mod predictor;

pub(super) use lookup::Lookup;
pub(super) use pace::{Costs, Record};
pub(super) use predictor::Predictor;
