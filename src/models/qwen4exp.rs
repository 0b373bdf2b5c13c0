//! Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with sparse attention and an n-gram table.

use std::collections::HashMap;

use super::layers::{DeltaStyle, Heads, Net, Products, Span};
use super::{Family, qwen35moe};
use crate::Result;
use crate::graph::{Finish, Gain, Ngram, NgramMix, Op, Residual, Source, Value, Vector};

pub const FAMILY: Family = Family { name: "qwen4exp", experts: qwen35moe::EXPERTS, build, draft: Some(draft) };
const DELTA: DeltaStyle = DeltaStyle { sigmoid_gate: true, ..qwen35moe::DELTA };

fn build(net: &mut Net) -> Result<Value> {
    let streams = Streams::read(net)?;
    let recurrent = net.recurrent_layers()?;
    let heads = net.heads(qwen35moe::ATTENTION)?;
    let spans = spans(net, &heads)?;
    if spans.iter().all(|span| matches!(span, Span::All)) {
        let path = net.file.gguf.path().display();
        log::warn!("{path}: its compress ratios are all 0, so attention is dense, unlike the published model's");
    }
    let mut ngram = ngram_table(net)?;

    let mut x = net.embed(streams.count, 1.0)?;
    for layer in 0..net.layers {
        net.file.enter(layer);
        if let Some((_, ngram)) = ngram.take_if(|(its_layer, _)| *its_layer == layer) {
            x = ngram_mix(net, ngram, x)?;
        }
        let (input, residual) = streams.open(net, "hc_attn", x)?;
        if matches!(spans[layer], Span::All) {
            net.skip_indexer()?;
        }
        x = if recurrent[layer] {
            net.delta(DELTA, input, residual)?
        } else {
            net.attention(&heads, spans[layer], input, residual)?
        };
        let (input, residual) = streams.open(net, "hc_ffn", x)?;
        x = net.moe(input, residual)?;
    }
    net.begin_head(x);
    let merged = streams.close(net, "output_hc", x)?;
    net.logits(merged, 1.0)
}

/// The block's attention is left dense, which is exact over as many positions as it is given.
fn draft(net: &mut Net, mut x: Value) -> Result<(Value, Option<Vector>)> {
    let (streams, heads) = (Streams::read(net)?, net.heads(qwen35moe::ATTENTION)?);
    let (input, residual) = streams.open(net, "hc_attn", x)?;
    x = net.attention(&heads, Span::All, input, residual)?;
    let (input, residual) = streams.open(net, "hc_ffn", x)?;
    x = net.moe(input, residual)?;
    net.graph.begin_head(x);
    Ok((streams.close(net, "nextn.hc_head", x)?, None))
}

fn spans(net: &mut Net, heads: &Heads) -> Result<Vec<Span>> {
    let blocks = net.file.list("attention.compress_ratios", net.layers)?.unwrap_or_else(|| vec![0; net.layers]);
    let mut known = HashMap::from([(0, Span::All)]);
    Ok(blocks.into_iter().map(|block| *known.entry(block).or_insert_with(|| net.selected_span(heads, block))).collect())
}

/// Hyper-connections: gates, computed through a bottleneck of `rank` numbers, mix the streams into one input.
struct Streams {
    count: usize,
    rank: usize,
}

impl Streams {
    fn read(net: &Net) -> Result<Self> {
        Ok(Self { count: net.file.size("hyper_connection.count")?, rank: net.file.size("hyper_connection.low_rank")? })
    }

    /// A sublayer's input, and how its output returns to the streams.
    fn open(&self, net: &mut Net, name: &str, x: Value) -> Result<(Value, Residual)> {
        let normed = net.norm(x, &format!("{name}_norm"))?;
        let [merged, down, inject] = ["down_inject", "down", "inject"].map(|part| format!("{name}_{part}"));
        let [down, inject] = net.file.stacked(&merged, [(&down, self.rank), (&inject, self.count)], x.width, 1)?;
        let mut products = Products::new("hc down", normed);
        let low = products.add_with(net, down, Finish::Silu(self.share()));
        let gates = products.add_with(net, inject, Finish::Scale(self.share()));
        products.push(net);
        Ok((self.mix(net, name, low, normed)?, Residual { stream: x, gain: Gain::Gated(gates) }))
    }

    /// The head's input, from which nothing returns.
    fn close(&self, net: &mut Net, name: &str, x: Value) -> Result<Value> {
        let normed = net.norm(x, &format!("{name}_norm"))?;
        let down = net.file.linear(&format!("{name}_down"), &[x.width, self.rank])?;
        let low = net.project("hc down", normed, down, Finish::Silu(self.share()));
        self.mix(net, name, low, normed)
    }

    fn mix(&self, net: &mut Net, name: &str, low: Value, normed: Value) -> Result<Value> {
        let up = net.file.matrix(&format!("{name}_up"), &[self.rank, normed.width])?;
        Ok(net.project("hc up", low, up.into(), Finish::Mix { normed }))
    }

    fn share(&self) -> f32 {
        (self.count as f32).recip()
    }
}

/// The table and the layer that reads it, if the model has one.
fn ngram_table(net: &Net) -> Result<Option<(usize, Ngram)>> {
    const TABLE: &str = "per_layer_token_embd";
    let file = &net.file;
    let layer = match file.optional::<Vec<usize>>("ple.layers")?.unwrap_or_default()[..] {
        [] => return Ok(None),
        [layer] if layer < net.layers => layer,
        _ => return Err(file.key_error("ple.layers", "must name one of the model's layers")),
    };
    let longest = file.size("ple.ngram_size")?;
    let heads = (longest - 1) * file.size("ple.heads_per_ngram")?;
    let numbers = |key, count: usize| {
        let numbers = Some(file.required::<Vec<u64>>(key)?).filter(|numbers| numbers.len() == count);
        numbers.ok_or_else(|| file.key_error(key, format!("must have {count} items")))
    };
    let table = file.matrix(TABLE, &[file.size("embedding_length_per_layer_input")?, file.shape(TABLE)?[1]])?;
    let ngram = Ngram {
        table,
        scale: file.optional_vector(&format!("{TABLE}.scale"), 1)?.map_or(1.0, |scale| scale[0]),
        multipliers: numbers("ple.layer_multipliers", longest)?,
        heads: numbers("ple.head_offsets", heads)?.into_iter().zip(numbers("ple.head_vocab_sizes", heads)?).collect(),
        end_token: file.required("ple.eos_token_id")?,
    };
    Ok(Some((layer, ngram)))
}

fn ngram_mix(net: &mut Net, ngram: Ngram, stream: Value) -> Result<Value> {
    let (width, dilation) = (ngram.heads.len() * ngram.table.columns(), ngram.multipliers.len());
    let key = net.file.linear("ple_key", &[width, stream.width])?;
    let value = net.file.linear("ple_value", &[width, net.width])?;
    let mut products = Products::new("ngram in", net.feed(Source::Ngram(ngram), width));
    let [key, value] = [key, value].map(|part| products.add(net, part));
    products.push(net);

    let out = net.graph.value(stream.width);
    net.graph.push(Op::NgramMix(NgramMix {
        stream,
        key,
        value,
        key_gain: net.gain("ple_norm_key", stream.width)?,
        query_gain: net.gain("ple_norm_query", stream.width)?,
        convolution_gain: net.gain("ple_norm_conv", stream.width)?,
        epsilon: net.epsilon,
        convolution: net.file.taps("ple_conv1d", net.file.size("ple.conv_kernel")?, stream.width)?,
        dilation,
        out,
    }));
    Ok(out)
}
