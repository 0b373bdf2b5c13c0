//! Drafts change the speed and nothing else.

use super::*;

/// So hot that a token depends only on the seed and its position. A test can then put the reply into the prompt.
fn hot(max_tokens: usize, drafting: Drafting) -> ReplyOptions {
    let (top_k, top_p, min_p) = (Some(0), Some(1.0), Some(0.0));
    ReplyOptions { temperature: Some(1e9), top_k, top_p, min_p, drafting, ..seeded(max_tokens) }
}

/// The tokens with their odds, which show any fault in the state to the last bit.
fn scored(chat: &mut Chat, prompt: &[u32], options: &ReplyOptions) -> (Vec<Event>, Counts) {
    let reply = chat.generate(prompt, &ReplyOptions { log_probabilities: Some(2), ..options.clone() }).unwrap();
    let mut events: Vec<_> = reply.map(Result::unwrap).filter(|event| !matches!(event, Event::Progress(_))).collect();
    let Some(Event::End(summary)) = events.pop() else { panic!("the last event is not the end") };
    (events, summary.counts)
}

fn reject_everywhere(model: &Model) {
    const LENGTH: usize = 16;
    let reply = alone(model, &[0; LENGTH], &hot(LENGTH, Drafting::Off));
    let spoiled = |wrong| Vec::from_iter((0..).zip(&reply).map(|(index, id)| id ^ u32::from(index == wrong)));
    let [drafting, plain] = [Drafting::Fixed(7), Drafting::Off].map(|drafting| hot(LENGTH, drafting));
    for place in 0..7 {
        // Two tokens make a match.
        let prompt = spoiled(2 + place);
        let (events, counts) = scored(&mut model.chat(), &prompt, &drafting);
        assert_eq!(events, scored(&mut model.chat(), &prompt, &plain).0, "wrong at {place}");
        assert!(counts.drafted > counts.accepted && counts.accepted >= place, "{counts:?}");

        // A device that samples is a token ahead, and a fault shows only in the state that it leaves.
        let prompt = spoiled(3 + place);
        let [after_drafts, expected] = [&drafting, &plain].map(|options| {
            let mut chat = model.chat();
            let (found, counts) = generate(&mut chat, &prompt, options);
            assert_eq!((&found, counts.drafted > counts.accepted), (&reply, options == &drafting));
            let (events, counts) = scored(&mut chat, &[&prompt[..], &found].concat(), &hot(1, Drafting::Off));
            assert!(counts.reused >= 2 * LENGTH - 8);
            events
        });
        assert_eq!(after_drafts, expected, "wrong at {place}");
    }
}

#[test]
fn a_rejection_at_any_position_leaves_no_trace() {
    for kind in ["granitemoe", "gpt-oss", "qwen35moe", "qwen4exp"] {
        reject_everywhere(&on_cpu(&Fixture::new(kind)));
    }
}

#[test]
fn a_rejection_leaves_no_trace_on_the_gpu() {
    for kind in ["granitemoe", "qwen4exp"] {
        reject_everywhere(&load(&Fixture::new(kind), &DeviceChoice::Gpu, None).unwrap());
    }
}

#[test]
fn the_text_is_the_same_at_any_temperature() {
    for fixture in [Fixture::new("granitemoe"), Fixture::new("qwen35moe").with_draft_block()] {
        let model = on_cpu(&fixture);
        let mut drafted = 0;
        for (temperature, drafting) in
            [0.0, 0.3, 1.5].into_iter().flat_map(|t| [(t, Drafting::Auto), (t, Drafting::Fixed(3))])
        {
            let options = ReplyOptions { temperature: Some(temperature), drafting, ..seeded(40) };
            let (reply, counts) = generate(&mut model.chat(), &[1, 2, 1, 2], &options);
            assert_eq!(reply, alone(&model, &[1, 2, 1, 2], &options));
            drafted += counts.drafted;
        }
        assert!(drafted > 0);
    }
}

#[test]
fn the_draft_block_draws_with_the_models_random_numbers() {
    for (kind, device) in
        [("qwen35moe", DeviceChoice::Cpu), ("qwen4exp", DeviceChoice::Cpu), ("qwen4exp", DeviceChoice::Gpu)]
    {
        let model = load(&Fixture::new(kind).with_draft_block(), &device, None).unwrap();
        let (reply, counts) = generate(&mut model.chat(), &ids(5, 1), &hot(25, Drafting::Fixed(7)));
        assert_eq!(reply, alone(&model, &ids(5, 1), &hot(25, Drafting::Off)));
        assert_eq!((counts.windows, counts.drafted, counts.accepted), (5, 20, 20), "{kind} on {device:?}");
    }
}

#[test]
fn replies_that_share_a_window_each_draft_and_get_what_they_would_alone() {
    for fixture in [Fixture::new("granitemoe"), Fixture::new("qwen35moe").with_draft_block()] {
        let model = on_cpu(&fixture);
        for drafting in [Drafting::Fixed(2), Drafting::Auto] {
            let options = |seed| ReplyOptions { seed: Some(seed), reuse: false, ..hot(24, drafting) };
            // The look-up finds the reply in the prompt, but for one token.
            let prompt = |seed| {
                let mut prompt = alone(&model, &[0; 24], &options(seed));
                prompt[9] ^= 1;
                prompt
            };
            let prompts = [1, 2].map(|seed| (prompt(seed), options(seed)));
            let (mut chat, pause) = (model.chat(), model.pause());
            let replies = prompts.each_ref().map(|(prompt, options)| chat.generate(prompt, options).unwrap());
            drop(pause);
            for ((found, counts), (prompt, options)) in replies.map(tokens).into_iter().zip(&prompts) {
                assert_eq!(found, alone(&model, prompt, options));
                assert!(drafting == Drafting::Auto || counts.accepted >= 10, "{counts:?}");
            }
        }
    }
}

#[test]
fn the_taps_of_a_chunk_are_those_of_its_last_tokens() {
    use crate::executor::{Id, Sampling, TAPPED_TOKENS, Token, Want, Window};
    let (file, options) = open(&granite(), None);
    let [expected, found] = DEVICES.map(|device| {
        let mut graph = crate::models::build(&file.gguf).unwrap().graph;
        graph.tap = graph.hidden;
        let mut executor = opened(&device).load(graph, Default::default(), &options, &mut |_| {}).unwrap();
        let token = |(position, id)| Token { id: Id::Known(id), sequence: 0, position, sampling: Sampling::GREEDY };
        let tokens = Vec::from_iter((0..).zip(ids(TAPPED_TOKENS + 3, 1)).map(token));
        let windows = tokens.chunks(if device == DeviceChoice::Cpu { 1 } else { tokens.len() });
        let run = |tokens: &[Token]| executor.run(Window { tokens: tokens.into(), want: Want::Nothing, input: vec![] });
        Vec::from_iter(windows.map(run).flat_map(|output| output.unwrap().taps))
    });
    assert_eq!(found.len() / TAPPED_TOKENS, expected.len() / (TAPPED_TOKENS + 3));
    // Rounding can change a token's experts, so most must agree, not all.
    let close = found.iter().rev().zip(expected.iter().rev()).filter(|&(a, b)| (a - b).abs() <= 0.02 * b.abs());
    assert!(close.count() > found.len() * 9 / 10);
}

#[test]
fn a_draft_block_in_another_file_must_suit_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let with = |block: Fixture| {
        let (file, options) = open(&Fixture::new("qwen35moe"), None);
        let options = LoadOptions { mtp: Mtp::File(block.write(folder.path())), ..options };
        Model::load(file, &opened(&DeviceChoice::Cpu), &options, &mut |_| {})
    };
    assert!(refusal(with(Fixture::new("qwen35moe"))).ends_with("has no MTP block"));
    assert!(refusal(with(Fixture::new("qwen4exp").with_draft_block())).ends_with("is for another model"));
    let mut block = Fixture::new("qwen35moe").with_draft_block();
    block.tensors.retain(|tensor| !tensor.name.starts_with("blk.") || tensor.name.starts_with("blk.4."));
    assert_eq!(generate(&mut with(block).unwrap().chat(), &[1], &hot(6, Drafting::Fixed(3))).1.accepted, 3);
}
