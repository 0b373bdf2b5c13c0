//! The budget, and what a model does within it.

use super::*;
use crate::engine::budget::Needs;
use crate::experts::Footprint;
use crate::gpu::{Pool, Room, StateSize};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// Roughly Qwen3.8-Flash-Next.
const LARGE: Needs = Needs {
    footprint: Footprint { experts: 36 * GIB, others: 3 * GIB, least: 120 * MIB },
    state: StateSize { page: 6 * MIB, sequence: 110 * MIB, most_pages: 8191 },
    draft_block: 0,
    context: 262_144,
};

fn laptop(total: u64, free: u64) -> Room {
    let gpu = total * GIB / 4 * 3;
    Room { gpu: Some(Pool { total: gpu, free: gpu }), ram: Some(Pool { total: total * GIB, free: free * GIB }) }
}

fn card(free: u64) -> Room {
    Room { gpu: Some(Pool { total: 80 * GIB, free: free * GIB }), ram: None }
}

fn plan(room: Room, options: LoadOptions) -> Result<MemoryPlan> {
    MemoryPlan::new(room, Needs { context: options.context.unwrap_or(LARGE.context), ..LARGE }, &options)
}

fn line(room: Room, options: LoadOptions) -> String {
    plan(room, options).map_or_else(|error| error.to_string(), |plan| plan.to_string())
}

fn capped(bytes: u64) -> LoadOptions {
    LoadOptions { memory: Some(bytes), ..LoadOptions::default() }
}

#[test]
fn the_budget_is_the_least_of_the_gpus_a_share_of_ram_and_what_is_free() {
    let usual = |room| line(room, LoadOptions::default());
    assert_eq!(
        usual(laptop(24, 20)),
        "up to 14.4 GiB (60 % of RAM); 36.0 GiB of experts stream through a cache of 11.1 GiB (31 %)"
    );
    assert_eq!(
        usual(laptop(24, 7)),
        "up to 6.0 GiB (what is free now); 36.0 GiB of experts stream through a cache of 2.7 GiB (7 %); \
         a chat can have 104960 tokens"
    );
    assert_eq!(usual(card(79)), "up to 78.0 GiB (what the GPU allows); all 39.0 GiB of weights are resident");
    assert_eq!(usual(Room { gpu: None, ram: None }), "no known limit; all 39.0 GiB of weights are resident");
    assert!(line(laptop(24, 7), capped(16 * GIB)).starts_with("up to 16.0 GiB (as requested)"));
    assert!(line(laptop(24, 7), capped(99 * GIB)).starts_with("up to 17.0 GiB (what the GPU allows)"));
}

#[test]
fn experts_stream_when_the_context_that_is_asked_for_needs_their_room() {
    let with = |context| plan(card(43), LoadOptions { context, ..LoadOptions::default() }).unwrap();
    let (usual, long) = (with(None), with(Some(200_000)));
    assert!(usual.expert_cache.is_none() && usual.is_context_cut && usual.context >= 32_768, "{usual:?}");
    assert_eq!((long.expert_cache, long.context, long.is_context_cut), (Some(36 * GIB), 200_000, false));
}

#[test]
fn a_refusal_names_the_least_that_works() {
    for context in [None, Some(100_000)] {
        let within = |mebibytes| plan(card(79), LoadOptions { context, ..capped(mebibytes * MIB) });
        let refused = refusal(within(1));
        let least: u64 = refused.split("at least ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        assert!(matches!(within(least - 1), Err(Error::OutOfMemory(_))), "{refused}");
        let plan = within(least).unwrap();
        assert!(plan.context >= context.unwrap_or(1) && plan.expert_cache >= Some(120 * MIB), "{plan:?}");
    }
    let narrow = Needs { state: StateSize { most_pages: 30, ..LARGE.state }, ..LARGE };
    let with = |context| MemoryPlan::new(card(79), narrow, &LoadOptions { context, ..LoadOptions::default() });
    assert_eq!(with(None).unwrap().context, 6144);
    assert!(refusal(with(Some(LARGE.context))).ends_with("a context of 6144 tokens, not 262144"));

    let cache = |text: &str| plan(card(20), LoadOptions { expert_cache: Some(text.parse()?), ..Default::default() });
    assert_eq!(refusal(cache("0.3%")), "the expert cache must be at least 120 MiB or 0.4 %, but is 110.6 MiB");
    for (text, bytes) in [("120MiB", 120 * MIB), ("25 %", 9 * GIB), ("1.5 gib", 1536 * MIB), ("2G", 2_000_000_000)] {
        assert_eq!(cache(text).unwrap().expert_cache, Some(bytes));
    }
    assert!(cache("0.4%").is_ok() && cache("100%").unwrap().expert_cache < Some(16 * GIB));
    assert!(["101%", "-1%", "nan%", "much", "", "-1GiB"].into_iter().all(|text| cache(text).is_err()));
}

#[test]
fn the_expert_cache_shrinks_on_request_and_when_idle_and_the_text_stays() {
    let folder = tempfile::tempdir().unwrap();
    let path = Fixture::with_experts("granitemoe", 32).write(folder.path());
    let load = |expert_cache| {
        let options = LoadOptions { cache: folder.path().into(), expert_cache, ..LoadOptions::default() };
        let file = ModelFile::open(path.to_str(), &options, &mut |_| {}).unwrap();
        Model::load(file, &opened(&DeviceChoice::Gpu), &options, &mut |_| {}).unwrap()
    };
    let options = ReplyOptions { drafting: Drafting::Off, ..seeded(6) };
    let expected = generate(&mut load(None).chat(), &[1], &options);
    assert_eq!((expected.1.prompt_experts, expected.1.decode_experts), (None, None));

    let model = load(Some(ExpertCache::Percent(100.0)));
    let reply = || {
        let (found, counts) = generate(&mut model.chat(), &[1], &options);
        assert_eq!(found, expected.0);
        let [prompt, decode] = [counts.prompt_experts, counts.decode_experts].map(Option::unwrap);
        assert_eq!(prompt.hits + prompt.misses + decode.hits + decode.misses, 6 * 2 * 3);
        model.memory().unwrap().experts
    };
    let whole = reply();
    assert_eq!((whole, model.expert_counts().unwrap().misses), (model.plan().unwrap().experts, 0));
    model.limit_expert_cache(Some(0)).unwrap();
    let least = reply();
    let resident = model.expert_map().unwrap().resident.concat().into_iter().filter(|&is_in| is_in).count();
    assert!(least < whole && resident < 64, "{least} of {whole} bytes, and {resident} experts");
    model.limit_expert_cache(None).unwrap();
    assert_eq!(model.memory().unwrap().experts, whole);
    model.forget();
    assert_eq!(model.memory().unwrap().experts, least);
    assert_eq!(reply(), whole);
}

#[test]
fn a_resident_model_refuses_state_beyond_its_cap_before_allocating() {
    use crate::executor::{Id, Sampling, Token, Want, Window};
    let (file, options) = open(&granite(), None);
    let device = opened(&DeviceChoice::Gpu);
    let load = |memory| {
        let graph = crate::models::build(&file.gguf).unwrap().graph;
        device.load(graph, crate::gpu::Settings { memory, ..Default::default() }, &options, &mut |_| {}).unwrap()
    };
    let at = |position| {
        let token = Token { id: Id::Known(1), sequence: 0, position, sampling: Sampling::GREEDY };
        Window { tokens: vec![token], want: Want::Nothing, input: Vec::new() }
    };
    let mut free = load(None);
    free.run(at(0)).unwrap();
    let used = free.gpu_memory().unwrap().total();
    let mut capped = load(Some(used + 4096));
    capped.run(at(0)).unwrap();
    assert!(matches!(capped.run(at(CONTEXT - 1)), Err(Error::OutOfMemory(_))));
    assert_eq!((capped.gpu_memory().unwrap().total(), capped.window_size(0, 100, Want::Samples)), (used, 8));
}
