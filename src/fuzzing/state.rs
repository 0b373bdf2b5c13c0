//! Saved chats.

use std::sync::{Arc, LazyLock};

use super::Choices;
use crate::cpu::CpuExecutor;
use crate::engine::saved::{self, Origin, State};
use crate::executor::{Executor, Snapshots, Window};
use crate::gguf::Gguf;
use crate::gpu::random_window;
use crate::graph::Graph;
use crate::models::{self, fixtures::Fixture};

const LENGTH: usize = 6;

struct Saved {
    graph: Arc<Graph>,
    origin: Origin,
    bytes: Vec<u8>,
}

static SAVED: LazyLock<[Saved; 3]> = LazyLock::new(|| {
    ["granitemoe", "gpt-oss", "qwen4exp"].map(|name| {
        let folder = tempfile::tempdir().unwrap();
        let file = Gguf::open(&Fixture::new(name).write(folder.path())).unwrap();
        let graph = Arc::new(models::build(&file).unwrap().graph);
        let mut executor = CpuExecutor::new(graph.clone());
        executor.run(random_window(&graph, LENGTH, 1)).unwrap();
        let snapshot = executor.save(0, LENGTH).unwrap();
        Saved { origin: Origin::new(&file, &executor.layout()), bytes: executor.export(&snapshot).unwrap(), graph }
    })
});

/// A file that is damaged either before or after it gets its hashes.
pub fn saved_chat(input: &[u8]) -> bool {
    let mut choices = Choices(input);
    let Saved { graph, origin, bytes } = choices.of(&*SAVED);
    let length = *choices.of(&[LENGTH, LENGTH, LENGTH, 0, 1, LENGTH + 1]);
    let mut state = State { ids: vec![1; length], bytes: bytes.clone() };
    if choices.below(4) > 0 {
        let reach = *choices.of(&[32, bytes.len()]);
        choices.damage(&mut state.bytes, reach);
    }
    let mut file = Vec::new();
    saved::encode(&mut file, *origin, &[state]).unwrap();
    choices.damage(&mut file, 100);

    let mut executor = CpuExecutor::new(graph.clone());
    let go_on = |State { ids, bytes }| {
        let snapshot = executor.import(ids.len(), &bytes)?;
        executor.restore(&snapshot, 0, &ids)?;
        let window = random_window(graph, ids.len() + 2, 1);
        executor.run(Window { tokens: window.tokens[ids.len()..].into(), ..window }).map(drop)
    };
    saved::decode(&file[..], "fuzzed".as_ref(), *origin)
        .and_then(|states| states.into_iter().try_for_each(go_on))
        .is_ok()
}
