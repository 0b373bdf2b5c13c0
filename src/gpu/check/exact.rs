//! Trials whose results are whole numbers, and so must be equal.

use super::layers::passing;
use super::trial::{Failure, Script, Verdict};
use crate::cpu;
use crate::executor::{Executor, Sampling, Want, Window};
use crate::gpu::memory::{Readback, SharedBuffer};
use crate::gpu::{Gpu, GpuExecutor, Settings};
use crate::graph::UNIT;

/// Temperature, top-k, top-p and min-p.
const SAMPLINGS: [(f32, u32, f32, f32); 8] = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 40, 1.0, 0.0),
    (1.0, 0, 0.6, 0.0),
    (1.5, 0, 1.0, 0.2),
    (2.0, 300, 0.8, 0.05),
    (1.0, 0, 0.0, 0.0),
    (1e-42, 1, 1.0, 0.0),
];

/// Samples eight rows of logits, each with its own settings, after `change` has been applied to each row.
pub fn samples(gpu: &Gpu, settings: &Settings, vocabulary: usize, rounds: u64, change: &dyn Fn(&mut [f32])) -> Verdict {
    let graph = passing(vocabulary);
    let mut executor = GpuExecutor::new(gpu, graph.clone(), settings, &mut |_| {})?;
    for round in 0..rounds {
        let mut script = Script::random(&graph, SAMPLINGS.len(), round);
        script.rows().for_each(|row| change(&mut row[..vocabulary]));
        for (token, (temperature, top_k, top_p, min_p)) in script.tokens.iter_mut().zip(SAMPLINGS) {
            // Up to the number of blocks of logits, top-k works from a short list.
            let top_k = if round % 2 == 1 { top_k.min(4) } else { top_k };
            token.sampling = Sampling { temperature, top_k, top_p, min_p, seed: round << 30 };
        }
        let rows = script.input.chunks(vocabulary + UNIT).zip(&script.tokens);
        let expected: Vec<_> =
            rows.map(|(row, token)| cpu::sample(&row[..vocabulary], &token.sampling, token.position)).collect();
        let got = executor.run(Window { tokens: script.tokens, want: Want::Samples, input: script.input })?.samples;
        if got != expected {
            return Err(Failure::Mismatch(format!("round {round} drew {got:?}, not {expected:?}")));
        }
    }
    Ok(())
}

/// Each submission must see what the host wrote in place before it, if the device has such buffers.
pub fn shared_buffer(gpu: &Gpu) -> Verdict {
    let Some(shared) = SharedBuffer::new(gpu, "check", 64)? else { return Ok(()) };
    let mut expected: Vec<u8> = Readback::fetch(gpu, gpu.encoder(), &shared.buffer)?;
    for at in [3, 59] {
        expected[at] ^= 7;
        // SAFETY: it lies in the buffer, which no submission is using.
        unsafe { shared.pointer().add(at).write(expected[at]) };
        if Readback::fetch::<u8>(gpu, gpu.encoder(), &shared.buffer)? != expected {
            return Err(Failure::Mismatch("the GPU does not see what the host wrote".into()));
        }
    }
    Ok(())
}
