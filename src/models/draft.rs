//! The hybrid Qwens' block for multi-token prediction (MTP): one more layer, which guesses the token after next.

use super::layers::Net;
use super::reader::Linear;
use super::{Architecture, open};
use crate::Result;
use crate::gguf::Gguf;
use crate::graph::{Finish, Gain, Graph, Matrix, Residual, Source, Value, Vector};

/// Through `2σ`, this shuts a stream's gate, and 0 opens it.
const SHUT: f32 = -80.0;

/// At position p, the block takes token p and the hidden state of position p − 1, and gives the logits of p + 1.
pub struct DraftBlock {
    /// Its input comes from [`Joiner::join`]. It can rewind, and its tap is its own hidden state.
    pub graph: Graph,
    /// The host's part.
    pub joiner: Joiner,
}

/// Makes the block's input. That is a few thousand numbers a token, which are on the host anyway.
pub struct Joiner {
    embeddings: Matrix,
    token_gain: Vector,
    hidden_gain: Vector,
    /// The norms that make a hidden state of the model's tap, and of the block's.
    tap_gains: Option<[Vector; 2]>,
    epsilon: f32,
}

/// Whose tap a hidden state comes from.
#[derive(Clone, Copy)]
pub enum Tapped {
    /// The model's.
    Model,
    /// The block's own.
    Block,
}

/// The block in `gguf`, if it has one, for the `model` that is built from `main`. The two may be one file.
///
/// # Errors
/// If the block is incomplete, or does not suit the model.
pub fn draft_block(gguf: &Gguf, main: &Gguf, model: &Architecture) -> Result<Option<DraftBlock>> {
    let (family, mut net) = open(gguf)?;
    net.file.enter(net.layers);
    let (Some(build), true) = (family.draft, net.file.has("nextn.eh_proj")) else { return Ok(None) };
    let wide = model.graph.hidden.map_or(0, |hidden| hidden.width);
    if family.name != model.name || !wide.is_multiple_of(net.width) {
        return Err(gguf.error("its draft block is for another model"));
    }
    let (token_gain, hidden_gain) = (net.gain("nextn.enorm", net.width)?, net.gain("nextn.hnorm", wide)?);
    let embeddings = net.own_or_shared("nextn.embed_tokens", "token_embd", model.vocabulary)?;
    let x = join(&mut net, wide)?;
    let (normed, own_gain) = build(&mut net, x)?;
    let shared_head = if gguf.tensor("output.weight").is_some() { "output" } else { "token_embd" };
    let head = net.own_or_shared("nextn.shared_head_head", shared_head, model.vocabulary)?;
    let logits = net.project("head", normed, head.into(), Finish::Scale(1.0));

    let model_gain = || open(main)?.1.gain("output_norm", wide);
    let tap_gains = own_gain.map(|own| model_gain().map(|model| [model, own])).transpose()?;
    let joiner = Joiner { embeddings, token_gain, hidden_gain, tap_gains, epsilon: net.epsilon };
    let graph = net.finish(logits)?;
    Ok(Some(DraftBlock { graph: Graph { tap: graph.hidden, ..graph }, joiner }))
}

/// Projects each stream's `[token; hidden]` into that stream alone, of a residual that starts as zeros.
fn join(net: &mut Net, wide: usize) -> Result<Value> {
    let matrix = net.file.matrix("nextn.eh_proj", &[2 * net.width, net.width])?;
    let streams = wide / net.width;
    let mut x = net.feed(Source::Caller, wide);
    for _ in 0..streams {
        let [pair, gates] = [2 * net.width, streams].map(|width| net.feed(Source::Caller, width));
        let into_stream = Finish::Residual(Residual { stream: x, gain: Gain::Gated(gates) });
        x = net.project("draft in", pair, Linear::from(matrix.clone()), into_stream);
    }
    Ok(x)
}

impl Net<'_> {
    /// A table with a row for each token: the draft block's, or else the model's.
    fn own_or_shared(&mut self, own: &str, shared: &str, vocabulary: usize) -> Result<Matrix> {
        self.file.enter(self.layers);
        let name = if self.file.has(own) { own } else { shared };
        if name == shared {
            self.file.leave();
        }
        let table = self.file.matrix(name, &[self.width, vocabulary]);
        self.file.enter(self.layers);
        table
    }
}

impl Joiner {
    /// One token's row of a window's input, from its id and the tap of the position before.
    pub fn join(&self, id: u32, tap: &[f32], from: Tapped) -> Vec<f32> {
        let mut token = vec![0.0; self.token_gain.len()];
        self.embeddings.decode_rows(id as usize, &mut token);
        let token = self.norm(&token, &self.token_gain);
        let hidden =
            self.tap_gains.as_ref().map_or_else(|| tap.to_vec(), |gains| self.norm(tap, &gains[from as usize]));
        let streams = hidden.chunks(token.len()).zip(self.hidden_gain.chunks(token.len()));
        let mut input = vec![0.0; hidden.len()];
        for (index, (stream, gain)) in streams.clone().enumerate() {
            input.extend(&token);
            input.extend(self.norm(stream, gain));
            input.extend((0..streams.len()).map(|gate| if gate == index { 0.0 } else { SHUT }));
        }
        input
    }

    fn norm(&self, x: &[f32], gain: &[f32]) -> Vec<f32> {
        let squares: f64 = x.iter().map(|&x| f64::from(x).powi(2)).sum();
        let scale = (squares / x.len() as f64 + f64::from(self.epsilon)).sqrt().recip() as f32;
        x.iter().zip(gain).map(|(x, gain)| x * scale * gain).collect()
    }
}
