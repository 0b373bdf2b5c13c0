//! Streamed experts must give the bits of resident ones, whatever the arena's size and however the reads go.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use super::*;
use crate::Error;
use crate::executor::Snapshots;
use crate::experts::{Disturbance, Footprint, Streaming};
use crate::gguf::Gguf;
use crate::gpu::memory::PADDING;
use crate::gpu::tiles::Class;
use crate::models::{self, fixtures::Fixture};

const EXPERTS: usize = 40;
/// Windows of one, a chunk, and then windows of both sizes again.
const MIXED: &[usize] = &[1, 1, 1, 1, 1, 1, 30, 8, 1, 7, 1, 1];
const MIXED_TOKENS: usize = 54;

struct Model {
    folder: tempfile::TempDir,
    path: PathBuf,
    graph: Arc<Graph>,
    footprint: Footprint,
}

impl Model {
    fn new(name: &str) -> Self {
        Self::of(Fixture::with_experts(name, EXPERTS))
    }

    /// Gives the experts of all layers but the third the same formats, so that they share a pool.
    fn of(mut fixture: Fixture) -> Self {
        for (seed, tensor) in (0..).zip(&mut fixture.tensors).filter(|(_, it)| it.name.ends_with("_exps.weight")) {
            let format = if tensor.name.starts_with("blk.2.") { Format::MXFP4 } else { Format::Q8_0 };
            let bytes = format.random(tensor.shape.iter().product(), seed);
            *tensor = Tensor::from_bytes(&tensor.name, &tensor.shape[..3], format, bytes);
        }
        let folder = tempfile::tempdir().unwrap();
        let path = fixture.write(folder.path());
        let graph = Arc::new(models::build(&Gguf::open(&path).unwrap()).unwrap().graph);
        Self { folder, path, footprint: Footprint::of(&graph), graph }
    }

    fn load(&self, gpu: &Gpu, streaming: Option<Streaming>, guarded: bool) -> crate::Result<GpuExecutor> {
        GpuExecutor::new(gpu, self.graph.clone(), &Settings { streaming, guarded, ..Default::default() }, &mut |_| {})
    }

    fn resident(&self, gpu: &Gpu) -> GpuExecutor {
        self.load(gpu, None, false).unwrap()
    }

    fn streamed(&self, gpu: &Gpu, streaming: Streaming) -> GpuExecutor {
        self.load(gpu, Some(streaming), false).unwrap()
    }

    fn least(&self) -> Streaming {
        Streaming::new(self.footprint.least)
    }

    fn expert_bytes(&self) -> u64 {
        crate::experts::layers(&self.graph)[0].expert_bytes() as u64
    }
}

fn delays() -> Option<Disturbance> {
    let rng = Mutex::new(fastrand::Rng::with_seed(1));
    Some(Disturbance(Arc::new(move || {
        let micros = [0, 0, 50, 300, 3000][rng.lock().unwrap().usize(..5)];
        std::thread::sleep(Duration::from_micros(micros));
        Ok(())
    })))
}

fn one(position: usize) -> Window {
    Window { tokens: vec![token(0, position)], want: Want::Values, input: Vec::new() }
}

#[test]
fn every_size_of_arena_gives_the_resident_bits() {
    for name in ["qwen4exp", "gpt-oss-merged"] {
        let model = Model::new(name);
        let (Footprint { experts, least, .. }, script) =
            (model.footprint, Script::random(&model.graph, MIXED_TOKENS, 1));
        assert!(2 * least < experts, "{:?}", model.footprint);
        for gpu in GPUS.iter() {
            let expected = script.run(&mut model.resident(gpu), MIXED);
            let mut executor = model.streamed(gpu, Streaming { disturbance: delays(), ..Streaming::new(experts) });
            for limit in [experts, experts * 15 / 16, experts / 2, least, least, experts * 3 / 4] {
                executor.limit_experts(limit).unwrap();
                assert!(
                    (limit * 3 / 4..=limit).contains(&executor.memory().experts),
                    "{limit}: {:?}",
                    executor.memory()
                );
                let before = executor.expert_counts().unwrap();
                assert_same_bits(&format!("{name} in {limit} bytes"), &script.run(&mut executor, MIXED), &expected);
                let counts = executor.expert_counts().unwrap() - before;
                assert!(counts.hits > 0 && counts.bytes_read >= counts.misses * model.expert_bytes(), "{counts:?}");
                assert!(limit < experts || counts.bytes_read == 0, "{counts:?}");
                assert!(limit > experts / 2 || counts.misses > 0, "{counts:?}");
            }
        }
    }
}

/// Twelve layers of nothing but experts, in ordinary memory.
fn stack() -> Arc<Graph> {
    let mut case = Case::new(8);
    let mut stream = case.input(64);
    for _ in 0..12 {
        let x = case.norm(stream, 1);
        let scores = case.linear(x, Format::F32, EXPERTS);
        let [gate, up, down] =
            [(); 3].map(|()| Experts { matrix: case.matrix(Format::Q8_0, 64, EXPERTS * 64), bias: None });
        let (residual, out) = (Residual { stream, gain: Gain::Constant(1000.0) }, case.builder.value(64));
        let activation = Activation::SwiGlu;
        case.builder.push(Op::Moe(Moe {
            x,
            scores,
            top_k: 2,
            gate,
            up,
            down,
            activation,
            shared: None,
            residual,
            out,
        }));
        stream = out;
    }
    case.finish(stream)
}

#[test]
fn a_rare_miss_far_into_a_long_submission_gives_the_resident_bits() {
    let graph = stack();
    // Wide tiles route inside gate/up.
    for (gpu, class) in GPUS.iter().flat_map(|gpu| [(gpu, Class::Apple), (gpu, Class::Wide)]) {
        let mut gpu = gpu.clone();
        gpu.target.class = class;
        let load = |streaming| {
            GpuExecutor::new(&gpu, graph.clone(), &Settings { streaming, ..Default::default() }, &mut |_| {}).unwrap()
        };
        let mut resident = load(None);
        for (seed, size) in (1..).zip([1, 8, 1, 3, 1, 8]) {
            let script = Script::random(&graph, 24, seed);
            let mut executor = load(Some(Streaming::new(Footprint::of(&graph).experts - 30_000 * seed)));
            assert_same_bits("rare misses", &script.run(&mut executor, &[size]), &script.run(&mut resident, &[size]));
            assert!(executor.expert_counts().unwrap().misses > 0, "seed {seed}");
        }
    }
}

#[test]
fn staged_reads_give_the_resident_bits_and_stay_in_bounds() {
    let model = Model::new("qwen3moe");
    let script = Script::random(&model.graph, MIXED_TOKENS, 2);
    for gpu in GPUS.iter() {
        let expected = script.run(&mut guarded(gpu, &model.graph), MIXED);
        let mut gpu = gpu.clone();
        gpu.zero_copy = false;
        let streaming = Streaming { prefetch: false, disturbance: delays(), ..model.least() };
        assert_same_bits(
            "staged",
            &script.run(&mut model.load(&gpu, Some(streaming), true).unwrap(), MIXED),
            &expected,
        );
    }
}

#[test]
fn an_arena_larger_than_a_binding_shrinks_to_the_least_and_back() {
    let mut fixture = Fixture::with_experts("qwen3moe", 200);
    fixture.set("expert_used_count", 1u32);
    let model = Model::of(fixture);
    let (Footprint { experts, least, .. }, script) = (model.footprint, Script::random(&model.graph, 12, 7));
    for gpu in GPUS.iter() {
        let expected = script.run(&mut model.resident(gpu), &[1]);
        let mut gpu = gpu.clone();
        gpu.target.binding_limit = experts as usize / 4;
        let mut executor = model.streamed(&gpu, Streaming::new(experts));
        for (limit, pools) in [(experts, 2), (least, 1), (experts, 2)] {
            executor.limit_experts(limit).unwrap();
            assert_eq!(
                (executor.memory().experts, executor.buffers.experts.arena.as_ref().unwrap().pools.len()),
                (limit, pools)
            );
            assert_same_bits("resized", &script.run(&mut executor, &[1]), &expected);
        }
    }
}

#[test]
fn a_chunk_reads_each_missing_expert_once_and_spares_the_arena() {
    let model = Model::new("qwen3moe");
    for gpu in GPUS.iter() {
        let mut executor = model.streamed(gpu, Streaming { prefetch: false, ..model.least() });
        // The same token again and again makes its experts the working set.
        let settle = |executor: &mut GpuExecutor| (0..200).for_each(|_| drop(executor.run(one(0)).unwrap()));
        settle(&mut executor);
        let before = executor.expert_counts().unwrap();
        Script::random(&model.graph, 64, 3).run(&mut executor, &[64]);
        let after = executor.expert_counts().unwrap();
        let counts = after - before;
        assert!(counts.misses > 30 && counts.hits + counts.misses <= 2 * EXPERTS as u64, "{counts:?}");
        assert_eq!(counts.bytes_read, counts.misses * model.expert_bytes());
        executor.run(one(0)).unwrap();
        assert_eq!((executor.expert_counts().unwrap() - after).misses, 0);
    }
}

#[test]
fn sampled_ids_run_ahead_and_profiles_work_while_streaming() {
    let model = Model::new("qwen4exp");
    for gpu in GPUS.iter() {
        let [expected, got] = [model.resident(gpu), model.streamed(gpu, model.least())].map(|mut executor| {
            executor.submit(sampled_window(Id::Known(5), 0)).unwrap();
            let sample = |position| {
                executor.submit(sampled_window(Id::Sampled(0), position)).unwrap();
                executor.wait().unwrap().samples
            };
            let samples: Vec<_> = (1..24).map(sample).collect();
            executor.wait().unwrap();
            let routed = executor.expert_map().unwrap().routed;
            let timings = executor.profile(sampled_window(Id::Known(9), 24)).unwrap();
            (samples, routed, timings.iter().filter(|timing| timing.name == "gate/up").count())
        });
        assert_eq!(got, expected);
        assert_eq!((got.1.iter().map(Vec::len).collect(), got.2), (vec![3; 4], 4));
    }
}

#[test]
fn a_failed_read_fails_its_window_and_no_other() {
    let model = Model::new("qwen3moe");
    let script = Script::random(&model.graph, MIXED_TOKENS, 4);
    let fuse = Arc::new(AtomicI64::new(-1));
    let lit = fuse.clone();
    let fail =
        move || if lit.fetch_sub(1, Ordering::Relaxed) == 0 { Err(io::Error::other("a bad sector")) } else { Ok(()) };
    let streaming = Streaming { prefetch: false, disturbance: Some(Disturbance(Arc::new(fail))), ..model.least() };
    for gpu in GPUS.iter() {
        let expected = script.run(&mut model.resident(gpu), MIXED);
        let mut executor = model.streamed(gpu, streaming.clone());
        for (size, reads) in [(1, 0), (1, 7), (8, 20), (30, 0), (30, 50)] {
            fuse.store(reads, Ordering::Relaxed);
            let mut windows =
                script.tokens.chunks_exact(size).map(|tokens| Window { tokens: tokens.to_vec(), ..one(0) });
            let error = windows.find_map(|window| executor.run(window).err()).expect("the fuse burns down");
            assert!(matches!(&error, Error::Io { path, .. } if *path == model.path), "{error}");
            assert!(error.to_string().ends_with("a bad sector"), "{error}");
            assert_same_bits("after a failure", &script.run(&mut executor, MIXED), &expected);
        }
        fuse.store(3, Ordering::Relaxed);
        assert!(matches!(model.load(gpu, Some(streaming.clone()), false), Err(Error::Io { .. })));
    }
}

#[test]
fn a_file_that_changes_or_vanishes_fails_the_window() {
    let set_time = |file: &fs::File, time| file.set_modified(time).unwrap();
    for gpu in GPUS.iter() {
        let model = Model::new("qwen3moe");
        let mut executor = model.streamed(gpu, model.least());
        executor.run(one(0)).unwrap();
        let away = model.folder.path().join("away");
        fs::rename(&model.path, &away).unwrap();
        assert!(
            matches!(executor.run(one(0)), Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::NotFound)
        );
        fs::rename(&away, &model.path).unwrap();
        executor.run(one(0)).unwrap();

        let file = fs::File::options().write(true).open(&model.path).unwrap();
        let original = file.metadata().unwrap().modified().unwrap();
        for time in [SystemTime::UNIX_EPOCH, original] {
            set_time(&file, time);
            assert!(executor.run(one(0)).unwrap_err().to_string().contains("the file changed"));
        }

        // Cut short in the middle of a window. Windows does not allow that while the file is mapped.
        #[cfg(unix)]
        {
            let (is_armed, cut) = (Arc::new(AtomicI64::new(0)), file.try_clone().unwrap());
            let trigger = is_armed.clone();
            let truncate = move || if trigger.load(Ordering::Relaxed) == 1 { cut.set_len(64) } else { Ok(()) };
            let mut executor =
                model.streamed(gpu, Streaming { disturbance: Some(Disturbance(Arc::new(truncate))), ..model.least() });
            is_armed.store(1, Ordering::Relaxed);
            let window = Window { tokens: Script::random(&model.graph, 8, 1).tokens, ..one(0) };
            assert!(executor.run(window).unwrap_err().to_string().contains("the file changed"));
        }
    }
}

#[test]
fn the_arena_gives_way_within_a_cap_and_grows_back() {
    let model = Model::new("qwen3moe");
    let script = Script::random(&model.graph, 16, 5);
    for gpu in GPUS.iter() {
        let too_small = model.load(gpu, Some(Streaming::new(model.footprint.least - 1)), false).err().unwrap();
        assert!(too_small.to_string().contains(&model.footprint.least.to_string()), "{too_small}");

        let mut resident = model.resident(gpu);
        let expected = script.run(&mut resident, &[8]);
        let cap = resident.memory().total() + 64 * PADDING as u64;
        let capped = |streaming| {
            let settings = Settings { memory: Some(cap), streaming, ..Default::default() };
            GpuExecutor::new(gpu, model.graph.clone(), &settings, &mut |_| {}).unwrap()
        };
        let mut resident = capped(None);
        assert_same_bits("resident", &script.run(&mut resident, &[8]), &expected);
        assert_eq!(resident.window_size(0, 1000, Want::Samples), 8, "there is no room for a chunk");
        assert!(matches!(resident.run(one(3000)), Err(Error::OutOfMemory(_))) && resident.memory().total() <= cap);

        let mut executor = capped(Some(Streaming::new(u64::MAX)));
        assert_same_bits("at first", &script.run(&mut executor, &[8]), &expected);
        let first = executor.memory();

        // Each sequence takes a page, and more pages than the first few must come out of the arena.
        let mut snapshots = Vec::new();
        let error = loop {
            executor.release(0);
            let values = executor.run(Window { tokens: script.tokens[..8].to_vec(), ..one(0) });
            let saved = values.and_then(|output| {
                assert_same_bits("while shrinking", &output.values, &expected[..output.values.len()]);
                executor.save(0, 8)
            });
            assert!(executor.memory().total() <= cap, "{:?}", executor.memory());
            match saved {
                Ok(snapshot) => snapshots.push(snapshot),
                Err(error) => break error,
            }
        };
        assert!(matches!(error, Error::OutOfMemory(_)) && executor.memory().experts < first.experts, "{error}");

        snapshots.into_iter().for_each(|snapshot| executor.forget(snapshot));
        executor.release(0);
        executor.trim();
        assert_same_bits("grown back", &script.run(&mut executor, &[8]), &expected);
        assert!(executor.memory().experts > first.experts * 7 / 8 && executor.memory().total() <= cap);
    }
}

#[test]
fn a_chunk_borrows_from_the_arena_within_a_cap_and_gives_it_back() {
    let model = Model::new("qwen3moe");
    for gpu in GPUS.iter() {
        let mut resident = model.resident(gpu);
        let chunk = Window { tokens: Script::random(&model.graph, 64, 1).tokens, ..one(0) };
        let expected = resident.run(chunk.clone()).unwrap();
        resident.run(one(0)).unwrap();
        let (cap, streaming) = (resident.memory().total(), Some(Streaming::new(u64::MAX)));
        let settings = Settings { memory: Some(cap), streaming, ..Default::default() };
        let mut executor = GpuExecutor::new(gpu, model.graph.clone(), &settings, &mut |_| {}).unwrap();
        assert_eq!(executor.run(chunk).unwrap(), expected);
        assert!(executor.memory().total() <= cap && executor.memory().experts < model.footprint.experts);
        (0..130).for_each(|_| drop(executor.run(one(0)).unwrap()));
        assert!(executor.memory().total() <= cap && executor.memory().experts == model.footprint.experts);
    }
}

#[test]
fn a_saved_profile_warms_the_next_arena() {
    let model = Model::new("qwen3moe");
    for (index, gpu) in GPUS.iter().enumerate() {
        let profile = Some(model.folder.path().join(format!("usage/{index}")));
        let misses = [(); 2].map(|()| {
            let mut executor =
                model.streamed(gpu, Streaming { profile: profile.clone(), prefetch: false, ..model.least() });
            executor.run(one(0)).unwrap();
            executor.expert_counts().unwrap().misses
        });
        assert!(misses[0] > 0 && misses[1] == 0, "{misses:?}");
    }
}

#[test]
fn the_bonus_keeps_the_first_ranks_and_fills_the_rest_from_the_arena() {
    let mut fixture = Fixture::with_experts("qwen3moe", EXPERTS);
    fixture.set("expert_used_count", 5u32);
    let model = Model::of(fixture);
    for gpu in GPUS.iter() {
        let mut exact = model.resident(gpu);
        let mut aware = model.streamed(gpu, Streaming { bonus: Some(100.0), ..model.least() });
        let mut changed = 0;
        for token in Script::random(&model.graph, 12, 6).tokens {
            // Only the first layer has the same scores in both.
            let resident = aware.expert_map().unwrap().resident.remove(0);
            let [expected, got] = [&mut exact, &mut aware].map(|executor| {
                executor.run(Window { tokens: vec![Token { position: 0, ..token }], ..one(0) }).unwrap();
                executor.expert_map().unwrap().routed.remove(0)
            });
            assert_eq!(got[..3], expected[..3]);
            assert!(got[3..].iter().all(|&expert| resident[expert as usize]), "{got:?} {resident:?}");
            changed += usize::from(got != expected);
        }
        assert!(changed > 0 && aware.expert_counts().unwrap().misses > 0);
    }
}
