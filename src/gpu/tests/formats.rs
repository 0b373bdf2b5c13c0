use super::*;
use crate::quant::fixtures;

#[test]
fn decoders_give_the_values_that_ggml_gives() {
    const WIDTH: usize = 256;
    for format in Format::ALL {
        let (plain, noise) = (fixtures::read(format, false), fixtures::read(format, true));
        let expected = [plain.1, noise.1].concat();
        let rows = expected.len() / WIDTH;
        let table = Matrix::whole(Tensor::from_bytes("blocks", [WIDTH, rows], format, [plain.0, noise.0].concat()));
        let mut case = Case::new(0);
        let out = case.builder.value(WIDTH);
        case.builder.push(Op::Embed(Embed { table, scale: 1.0, out }));
        let graph = case.finish(out);
        let tokens = (0..rows).map(|row| Token { id: Id::Known(row as u32), ..token(0, row) }).collect();
        let script = Script { tokens, input: Vec::new() };
        for gpu in GPUS.iter() {
            let decoded = script.run(&mut guarded(gpu, &graph), &[8]);
            for (unit, (got, expected)) in decoded.chunks(UNIT).zip(expected.chunks(UNIT)).enumerate() {
                // A fused multiply-add rounds once where ggml rounds twice.
                let tolerance = 2.0
                    * f32::EPSILON
                    * expected
                        .iter()
                        .fold(0.0_f32, |most, value| if value.is_finite() { most.max(value.abs()) } else { most });
                // GPUs may flush a subnormal scale to zero.
                let tolerance = tolerance.max(8.0 * f32::MIN_POSITIVE);
                let close = got.iter().zip(expected).all(|(a, b)| a == b || (a - b).abs() <= tolerance);
                assert!(close, "{format}, unit {unit}: {got:?} for {expected:?}");
            }
        }
    }
}
