use std::collections::HashSet;

use fastrand::Rng;

use super::*;
use crate::gguf::Tensor;
use crate::quant::Format;

const EXPERTS: usize = 32;

/// Layers of one part, with `128 * rows` bytes an expert.
fn layers(rows: &[usize]) -> Vec<Layer> {
    let part =
        |rows: usize| Tensor::from_bytes("part", [32, rows, EXPERTS], Format::F32, vec![0; 128 * rows * EXPERTS]);
    rows.iter().map(|&rows| Layer { experts: EXPERTS, top_k: 1, parts: vec![part(rows)] }).collect()
}

fn cache(layers: &[Layer], slots: usize) -> Cache {
    let mut cache = Cache::new(layers, Division::new(layers, 0, usize::MAX));
    cache.resize(0, slots);
    cache
}

/// Has a token choose an expert, and says whether it was absent.
fn choose(cache: &mut Cache, layer: usize, expert: usize) -> bool {
    let is_absent = !cache.has(layer, expert);
    if is_absent {
        let slot = cache.reserve(layer, 1, |_, _| false)[0];
        cache.fill(layer, expert, slot);
    }
    cache.usage.note(layer, &Vec::from_iter((0..EXPERTS).map(|other| u32::from(other == expert))), 1);
    is_absent
}

#[test]
fn a_division_fits_its_arena_and_its_bindings_and_always_runs() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..200 {
        let layers = layers(&Vec::from_iter((0..rng.usize(1..12)).map(|_| rng.usize(1..4))));
        let (least, whole) = (Division::new(&layers, 0, usize::MAX).least_bytes(), 128 * 3 * 12 * EXPERTS as u64);
        let (arena, binding) = (rng.u64(least..whole), rng.usize(3 * 128 * 8..40_000));
        let division = Division::new(&layers, arena, binding);
        let mut slots = division.divide(arena);
        for limit in [arena, rng.u64(..arena), rng.u64(..arena), arena] {
            slots = division.adjust(slots, limit);
            assert!(division.bytes(&slots) <= limit.max(division.least_bytes()) && division.least_bytes() <= arena);
            for (layer, &pool) in layers.iter().zip(&division.pool_of) {
                assert_eq!(division.pools[pool].part_bytes, layer.part_bytes());
                assert!(slots[pool] >= 8 && slots[pool] * layer.expert_bytes() <= binding);
            }
        }
    }
}

#[test]
fn an_arena_larger_than_a_binding_holds_every_expert() {
    let layers = layers(&[1; 7]);
    let (whole, binding) = (128 * 7 * EXPERTS as u64, 128 * 5 * EXPERTS / 2);
    let division = Division::new(&layers, whole, binding);
    assert_eq!((division.bytes(&division.divide(whole)), division.pools.len()), (whole, 4));
}

#[test]
fn resizing_keeps_the_likeliest_and_says_where_they_move() {
    let (layers, mut rng) = (layers(&[1, 1]), Rng::with_seed(2));
    let mut cache = cache(&layers, 20);
    for count in [9, 30, 8, 8, 21] {
        (0..60).for_each(|_| _ = choose(&mut cache, rng.usize(..2), rng.usize(..EXPERTS)));
        let all = || (0..2).flat_map(|layer| (0..EXPERTS).map(move |expert| (layer, expert)));
        let before: Vec<_> = all().filter(|&(l, e)| cache.has(l, e)).map(|(l, e)| (l, e, cache.row(l)[e])).collect();
        let moves = cache.resize(0, count);
        let (kept, dropped): (Vec<_>, Vec<_>) = before.iter().partition(|&&(l, e, _)| cache.has(l, e));
        let expected: HashSet<_> =
            kept.iter().map(|&&(l, e, slot)| (slot as usize, cache.row(l)[e] as usize)).collect();
        assert_eq!((moves.len(), HashSet::from_iter(moves)), (count.min(before.len()), expected));
        let score = |&&(l, e, _): &&(usize, usize, u32)| cache.usage.score(l, e);
        assert!(dropped.iter().all(|a| kept.iter().all(|b| score(a) <= score(b))));
    }
}

#[test]
fn pinned_and_reserved_slots_are_never_taken() {
    let mut cache = cache(&layers(&[1]), 8);
    (0..8).for_each(|expert| _ = choose(&mut cache, 0, expert));
    assert_eq!(cache.reserve(0, 2, |_, expert| expert < 5).len(), 2);
    assert_eq!(cache.reserve(0, 8, |_, expert| expert < 5).len(), 1);
    assert_eq!(Vec::from_iter((0..8).filter(|&expert| cache.has(0, expert))), [0, 1, 2, 3, 4]);
}

#[test]
fn eviction_follows_frequency_or_recency_whichever_tells_more() {
    let mut rng = Rng::with_seed(3);
    let mut misses = |next: &mut dyn FnMut(&mut Rng, usize) -> usize| {
        let mut cache = cache(&layers(&[1]), 9);
        (0..4000).filter(|&token| choose(&mut cache, 0, next(&mut rng, token))).count()
    };
    // Eight experts take 80 % for ever. Keeping them misses about 770 times, and LRU about 1,450.
    let popular = misses(&mut |rng, _| if rng.f32() < 0.8 { rng.usize(..8) } else { rng.usize(8..EXPERTS) });
    // Three experts take everything for 50 tokens, and all are as popular in the end.
    let bursts = misses(&mut |rng, token| (token / 50 * 3 + rng.usize(..3)) % EXPERTS);
    assert!(popular < 900 && bursts < 300, "{popular} {bursts}");
}

#[test]
fn a_profile_returns_as_saved_and_a_damaged_one_is_refused() {
    let (folder, layers) = (tempfile::tempdir().unwrap(), layers(&[1, 1]));
    let (path, mut cache) = (folder.path().join("usage/model"), cache(&layers, 8));
    choose(&mut cache, 1, 5);
    cache.usage.save(&path).unwrap();
    let mut usage = Usage::new(&layers);
    usage.load(&path).unwrap();
    assert!(usage.score(1, 5) == 1.0 && usage.score(1, 4) < 1e-9);
    assert!(Usage::new(&layers[..1]).load(&path).is_err());

    let bytes = std::fs::read(&path).unwrap();
    let not_a_number = [&bytes[..bytes.len() - 4], &[0xff; 4]].concat();
    for damaged in [&bytes[1..], &bytes[..bytes.len() - 1], &not_a_number, &[]] {
        std::fs::write(&path, damaged).unwrap();
        assert!(usage.load(&path).is_err() && usage.score(1, 5) == 1.0);
    }
}
