use super::*;
use crate::gguf::Gguf;
use crate::models::{self, fixtures};

fn graph(name: &str) -> Graph {
    let gguf = Gguf::open(&fixtures::write(name, tempfile::tempdir().unwrap().path())).unwrap();
    models::build(&gguf).unwrap().graph
}

#[test]
fn broken_promises_are_named() {
    let sound = graph("qwen4exp");
    // Changes the first op of a kind.
    macro_rules! refused {
        ($cause:literal, $pattern:pat => $change:expr) => {
            let mut graph = sound.clone();
            graph.ops.iter_mut().find_map(|op| if let $pattern = op { Some($change) } else { None }).unwrap();
            let error = graph.check().unwrap_err();
            assert!(error.contains($cause), "{error}");
        };
    }
    refused!("lacks rows", Op::Embed(op) => op.table.first = 1);
    refused!("lacks rows", Op::Project(op) => op.parts[0].matrix.run = 0);
    refused!("lacks rows", Op::Project(op) => op.parts[0].matrix.stride = usize::MAX);
    refused!("lacks rows", Op::Moe(op) => op.up.matrix.run = 96);
    refused!("bias", Op::Project(op) => op.parts[0].bias = Some([0.0].into()));
    refused!("projection's width", Op::Project(op) => op.parts[0].out.width += 1);
    refused!("written twice", Op::Project(op) => op.parts[1].out = op.parts[0].out);
    refused!("unwritten", Op::Norm(op) => op.x = op.out);
    refused!("value's width", Op::Norm(op) => op.x.width *= 2);
    refused!("streams", Op::Norm(op) => op.streams = 16);
    refused!("multiple of 32", Op::Norm(op) => op.streams = 3);
    refused!("gains", Op::Norm(op) => op.gain = [1.0].into());
    refused!("head size", Op::Attention(op) => op.head_size = 12);
    refused!("sinks", Op::Attention(op) => op.sinks = Some([0.0].into()));
    refused!("angles", Op::Attention(op) => op.pairing = Pairing::Adjacent);
    refused!("sliding window", Op::Attention(op) => op.reach = Reach::Sliding(0));
    refused!("block of 3", Op::Attention(Attention { reach: Reach::Selected(indexer), .. }) => indexer.block = 3);
    refused!("angles", Op::Attention(Attention { reach: Reach::Selected(indexer), .. }) => indexer.block = 8);
    refused!("head size", Op::Delta(op) => op.head_size = 8);
    refused!("taps", Op::Delta(op) => op.convolution = op.convolution.repeat(3).into());
    refused!("gates", Op::Delta(op) => op.beta = op.z);
    refused!("experts per token", Op::Moe(op) => op.top_k = 8);
    refused!("are needed", Op::Moe(op) => op.gate = op.down.clone());
    refused!("stream gates", Op::Moe(op) => op.residual.gain = Gain::Gated(op.scores));
    refused!("dilation", Op::NgramMix(op) => op.dilation = 9);
    refused!("head's", Op::Feed(Feed { source: Source::Ngram(ngram), .. }) => ngram.heads[3].1 = u64::MAX);
    refused!("frequencies", Op::Feed(Feed { source: Source::Angles { rope, .. }, .. }) => rope.frequencies.clear());

    assert!(Graph { head: 0, ..sound.clone() }.check().unwrap_err().contains("keeps state"));
    let normed = sound.ops.iter().find_map(|op| if let Op::Norm(norm) = op { Some(norm.out) } else { None }).unwrap();
    assert!(Graph { output: normed, ..sound }.check().unwrap_err().contains("only matrix products"));
}

#[test]
fn a_token_reads_its_own_experts_and_one_embedding() {
    let gguf = Gguf::open(&fixtures::write("qwen35moe", tempfile::tempdir().unwrap().path())).unwrap();
    let model = models::build(&gguf).unwrap();
    let read = gguf.tensors().iter().map(|tensor| match tensor.bytes().len() {
        bytes if tensor.name.contains("token_embd") => bytes / model.vocabulary,
        bytes if tensor.name.contains("_exps") => bytes / model.experts * model.top_k,
        bytes if tensor.shape[0] >= 64 && !tensor.name.contains("norm") => bytes,
        _ => 0,
    });
    assert_eq!(model.graph.weight_bytes_per_token(), read.sum::<usize>());
}
