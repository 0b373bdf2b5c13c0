use super::*;
use crate::cpu;
use crate::gpu::Router;

const GROUP_SIZE: usize = 4;

/// `Group` in `wgsl/moe/group.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
struct Group {
    expert: u32,
    slot: u32,
    weight: f32,
    count: u32,
    members: [u8; 8],
}

fn slot(expert: usize) -> u32 {
    if expert % 3 == 1 { 1000 + expert as u32 } else { u32::MAX }
}

/// Runs the route kernel alone on each window of scores, and compares its groups with the CPU's choice.
fn check(experts: usize, top_k: usize, bonus: Option<f32>, windows: &[Vec<f32>]) {
    let resident: Vec<_> = (0..experts).map(|expert| slot(expert) != u32::MAX).collect();
    let residency = bonus.map(|_| ((0..experts).map(slot).collect(), bonus));
    let router = Router { experts, top_k, group_size: GROUP_SIZE, residency, repeats: 1 };
    for gpu in GPUS.iter() {
        let (mut executor, _) = router.load(gpu, &Settings { guarded: true, ..Default::default() }).unwrap();
        for input in windows {
            let tokens = (0..input.len() / experts).map(|position| token(0, position)).collect();
            let values = executor.run(Window { tokens, want: Want::Values, input: input.clone() }).unwrap().values;
            let groups: &[Group] = bytemuck::cast_slice(&values);
            for (scores, groups) in input.chunks(experts).zip(groups.chunks(top_k)) {
                let scores: Vec<_> = scores.iter().map(|&score| f64::from(score)).collect();
                let expected = cpu::route(&scores, top_k, bonus.map(|bonus| (&resident[..], f64::from(bonus))));
                for (group, &(expert, weight)) in groups.iter().zip(&expected) {
                    let same_weight =
                        (f64::from(group.weight) - weight).abs() < 1e-6 || (weight.is_nan() && group.weight.is_nan());
                    assert!(
                        group.expert as usize == expert && same_weight,
                        "{group:?} for {expert}, {weight} of {expected:?}"
                    );
                    assert_eq!(group.slot, if bonus.is_some() { slot(expert) } else { group.expert });
                }
            }
            assert_grouped(groups);
        }
    }
}

/// Every pair is in exactly one group, of its own expert, and there are as few groups as can be.
fn assert_grouped(groups: &[Group]) {
    let mut seen = Vec::new();
    for group in groups {
        let members = &group.members[..group.count as usize];
        assert!(
            members.len() <= GROUP_SIZE && members.iter().all(|&pair| groups[usize::from(pair)].expert == group.expert)
        );
        seen.extend_from_slice(members);
        let same = || groups.iter().filter(|other| other.expert == group.expert);
        assert_eq!(same().filter(|other| other.count > 0).count(), same().count().div_ceil(GROUP_SIZE));
    }
    seen.sort_unstable();
    assert_eq!(seen, (0..groups.len() as u8).collect::<Vec<_>>());
}

fn random_windows(experts: usize, count: usize) -> Vec<Vec<f32>> {
    let mut rng = fastrand::Rng::with_seed(experts as u64);
    (0..count).map(|index| (0..(index % 8 + 1) * experts).map(|_| 8.0 * rng.f32() - 4.0).collect()).collect()
}

/// Ties, NaN, infinities, signed zeros and equal scores.
fn hostile_windows(experts: usize) -> Vec<Vec<f32>> {
    let mut rng = fastrand::Rng::with_seed(5);
    let pools: [&[f32]; 7] = [
        &[0.25],
        &[f32::NAN],
        &[f32::NEG_INFINITY],
        &[0.0, -0.0],
        &[-1.0, 0.5, 2.0],
        &[f32::NAN, -f32::NAN, f32::NEG_INFINITY, -3.0],
        &[f32::INFINITY, f32::MAX, 1.0, f32::NAN],
    ];
    pools.iter().map(|pool| (0..8 * experts).map(|_| pool[rng.usize(..pool.len())]).collect()).collect()
}

#[test]
fn routing_matches_with_512_experts() {
    check(512, 10, None, &[random_windows(512, 200), hostile_windows(512)].concat());
}

#[test]
fn routing_matches_with_a_bonus_for_resident_experts() {
    check(256, 8, Some(0.85), &[random_windows(256, 200), hostile_windows(256)].concat());
}

#[test]
fn routing_matches_at_the_limits() {
    for (experts, top_k) in [(1024, 16), (1, 1), (37, 16), (5, 5)] {
        check(experts, top_k, None, &[random_windows(experts, 8).split_off(5), hostile_windows(experts)].concat());
    }
}
