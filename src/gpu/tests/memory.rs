use super::*;
use crate::gguf::Gguf;
use crate::gpu::memory::SharedBuffer;
use crate::models::{self, fixtures::Fixture};

#[test]
fn a_submission_sees_what_the_host_wrote_to_a_shared_buffer() {
    for gpu in GPUS.iter() {
        assert_eq!(
            SharedBuffer::new(gpu, "test", 60).unwrap().is_some(),
            gpu.zero_copy && gpu.info().backend != "dx12"
        );
        check::exact::shared_buffer(gpu).unwrap();
        let mut plain = gpu.clone();
        plain.zero_copy = false;
        assert!(SharedBuffer::new(&plain, "test", 60).unwrap().is_none());
    }
}

#[test]
fn mapped_weights_give_the_bits_of_uploaded_ones() {
    let folder = tempfile::tempdir().unwrap();
    let file = Gguf::open(&Fixture::new("granitemoe").write(folder.path())).unwrap();
    let graph = Arc::new(models::build(&file).unwrap().graph);
    for gpu in GPUS.iter() {
        let logits = |zero_copy| {
            let mut gpu = gpu.clone();
            gpu.zero_copy &= zero_copy;
            let mut executor = GpuExecutor::new(&gpu, graph.clone(), &Settings::default(), &mut |_| {}).unwrap();
            let token = Token { id: Id::Known(5), sequence: 0, position: 0, sampling: Sampling::GREEDY };
            executor.run(Window { tokens: vec![token], want: Want::Values, input: Vec::new() }).unwrap().values
        };
        assert_eq!(logits(true), logits(false));
    }
}

#[test]
fn every_adapter_has_a_known_amount_of_memory() {
    for gpu in GPUS.iter() {
        let room = gpu.room();
        assert_eq!((room.gpu.is_none(), room.ram.is_some()), (gpu.info().software, gpu.shares_memory()));
        assert!(room.gpu.iter().chain(&room.ram).all(|pool| (1..=pool.total).contains(&pool.free)), "{room:?}");
    }
}
