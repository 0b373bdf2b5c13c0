//! The causal convolution of each channel over a sequence's latest tokens.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// The inputs that are still in reach, the newest first. Those before the sequence's start are zero.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct History(VecDeque<Vec<f64>>);

impl History {
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|input| size_of_val(&input[..])).sum()
    }

    pub fn has_channels(&self, channels: usize) -> bool {
        self.0.iter().all(|input| input.len() == channels)
    }

    /// Takes the next input. `weights` is `[channel][tap]`, oldest tap first, the taps `dilation` tokens apart.
    pub fn convolve(&mut self, input: Vec<f64>, weights: &[f32], dilation: usize) -> Vec<f64> {
        let taps = weights.len() / input.len();
        self.0.truncate((taps - 1) * dilation);
        self.0.push_front(input);
        let sums = weights.chunks(taps).enumerate().map(|(channel, weights)| {
            let inputs = self.0.iter().step_by(dilation);
            inputs.zip(weights.iter().rev()).map(|(input, &weight)| input[channel] * f64::from(weight)).sum::<f64>()
        });
        sums.collect()
    }
}
