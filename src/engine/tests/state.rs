//! Batching and reuse: whatever else the model does or did, a reply is the one that it would give alone.

use std::sync::mpsc;
use std::task::Poll;

use super::*;

#[test]
fn every_turn_equals_a_fresh_chat_and_reuses_what_it_can() {
    for device in DEVICES {
        for kind in KINDS {
            let model = load(&Fixture::new(kind), &device, None).unwrap();
            let mut chat = model.chat();
            let mut turn = |prompt: &[u32]| {
                let (reply, counts) =
                    generate(&mut chat, prompt, &ReplyOptions { drafting: Drafting::Off, ..seeded(3) });
                assert_eq!(reply, alone(&model, prompt, &seeded(3)), "{kind} on {device:?}");
                (reply, counts.reused)
            };
            // No prompt is long enough for a chunk, whose rounding differs from that of windows.
            let first = ids(9, 1);
            let (reply, _) = turn(&first);
            assert_eq!(turn(&ids(9, 3)).1, 0);
            let mut second = [first, reply, ids(4, 2)].concat();
            assert_eq!(turn(&second).1, 11);
            assert_eq!(turn(&second).1, 15);
            // A model that cannot rewind keeps a state where it sees two prompts part.
            second[5] ^= 1;
            assert_eq!(turn(&second).1, if kind == "granitemoe" { 5 } else { 0 });
            second[5] ^= 2;
            assert_eq!(turn(&second).1, 5);
        }
    }
}

/// What is reused was read in other windows and chunks than a fresh chat reads it in.
#[test]
fn reuse_around_chunks_changes_probabilities_only_by_rounding() {
    for kind in KINDS {
        let model = load(&Fixture::new(kind), &DeviceChoice::Gpu, None).unwrap();
        let next = |prompt: &[u32], reuse| {
            let options = ReplyOptions { log_probabilities: Some(8), reuse, ..seeded(1) };
            let mut chat = model.chat();
            let events: Vec<_> = chat.generate(prompt, &options).unwrap().map(Result::unwrap).collect();
            let odds =
                events.iter().find_map(|event| if let Event::Token(token) = event { token.odds.clone() } else { None });
            let Some(Event::End(summary)) = events.last() else { panic!("the last event is not the end") };
            (odds.unwrap().likeliest, summary.counts.reused, chat)
        };
        let mut prompt = ids(20, 1);
        let mut chats = vec![next(&prompt, true).2];
        for added in [5, 20] {
            let before = prompt.len();
            prompt.extend(ids(added, 2));
            let ((warm, reused, chat), (cold, ..)) = (next(&prompt, true), next(&prompt, false));
            chats.push(chat);
            assert!(reused >= before - 1, "{kind} reused {reused} of {before}");
            for (warm, cold) in warm.iter().zip(&cold) {
                assert!((warm.1 - cold.1).abs() < 0.02, "{kind}: {warm:?} after reuse, {cold:?} without");
            }
        }
    }
}

#[test]
fn replies_that_share_pages_do_not_disturb_each_other() {
    let model = load(&granite(), &DeviceChoice::Gpu, None).unwrap();
    let start = ids(260, 1);
    let [first, second] = [2, 3].map(|seed| [start.clone(), ids(3, seed)].concat());
    let expected = generate(&mut model.chat(), &first, &seeded(3)).0;
    let mut chat = model.chat();
    generate(&mut chat, &first, &seeded(1));
    assert_eq!(generate(&mut chat, &second, &seeded(3)).1.reused, 260);
    let (reply, counts) = generate(&mut chat, &first, &seeded(3));
    assert_eq!((reply, counts.reused), (expected, 262));

    assert!(model.memory().unwrap().state > 0);
    drop(chat);
    assert_eq!(model.memory().unwrap().state, 0);
}

#[test]
fn a_recurrent_model_resumes_at_an_edited_message() {
    let model = on_cpu(&Fixture::new("qwen35moe").with_text());
    let system = Message::system("Be brief.");
    let turn = |messages: &[Message]| {
        let summary = finish(model.reply(messages, &seeded(4)).unwrap());
        let fresh = finish(model.reply(messages, &ReplyOptions { reuse: false, ..seeded(4) }).unwrap());
        assert_eq!(summary.message, fresh.message);
        summary.counts
    };
    let mut messages = vec![system.clone(), Message::user("Hello")];
    let first = turn(&messages);
    messages.extend([Message::assistant("Not what it said."), Message::user("Go on")]);
    assert_eq!(turn(&messages).reused, first.prompt - "assistant\n".len());
    messages[3] = Message::user("Stop");
    assert_eq!(turn(&messages).reused, first.prompt + "Not what it said.".len() + 3);
    assert_eq!(turn(&[system, Message::user("Other")]).reused, "<system\nBe brief.>\n<".len());
}

#[test]
fn a_short_turn_deep_in_a_recurrent_chat_is_read_in_one_pass() {
    let mut chat = on_cpu(&Fixture::new("qwen35moe")).chat();
    let prompt = ids(640 + 30, 1);
    let mut reused = |length| generate(&mut chat, &prompt[..length], &seeded(1)).1.reused;
    // Repeating a turn shows where its checkpoint is. One of 10 tokens gets none, and one of 20 does.
    assert_eq!([640, 650, 650, 670, 670].map(&mut reused), [0, 640, 640, 650, 669]);
}

#[test]
fn old_states_go_when_the_budget_is_full_or_their_chat_is_dropped() {
    let (file, options) = open(&granite(), None);
    // A position takes 512 bytes.
    let options = LoadOptions { chat_memory: Some(50 * 512), ..options };
    let model = Model::load(file, &opened(&DeviceChoice::Cpu), &options, &mut |_| {}).unwrap();
    let mut chat = model.chat();
    let reused = |chat: &mut Chat, seed| generate(chat, &ids(20, seed), &seeded(1)).1.reused;
    assert_eq!([1, 2, 1, 3, 1, 2].map(|seed| reused(&mut chat, seed)), [0, 0, 19, 0, 19, 0]);
    drop(chat);
    assert_eq!(reused(&mut model.chat(), 2), 0);
}

#[test]
fn a_reply_dropped_at_any_step_leaves_a_chat_that_continues() {
    for device in DEVICES {
        let model = load(&Fixture::new("qwen35moe"), &device, None).unwrap();
        let prompt = ids(27, 1);
        let whole = [prompt.clone(), alone(&model, &prompt, &seeded(9))].concat();
        let expected = alone(&model, &whole, &seeded(3));
        for steps in 0..8 {
            let mut chat = model.chat();
            chat.generate(&prompt, &seeded(9)).unwrap().take(steps).count();
            while model.activity().running > 0 {
                std::thread::yield_now();
            }
            assert_eq!(generate(&mut chat, &whole, &seeded(3)).0, expected);
        }
    }
}

#[test]
fn more_chats_than_fit_a_window_get_the_tokens_that_they_would_alone() {
    for (device, kind) in DEVICES.iter().flat_map(|device| [(device, "granitemoe"), (device, "qwen4exp")]) {
        let model = load(&Fixture::new(kind), device, None).unwrap();
        let cases = Vec::from_iter((0..11).map(|case| {
            let log_probabilities = (case % 4 == 3).then_some(1);
            (ids(1 + 2 * case, case as u64), ReplyOptions { log_probabilities, ..seeded(12 - case) })
        }));
        let pause = model.pause();
        let replies = Vec::from_iter(cases.iter().map(|(prompt, options)| model.chat().generate(prompt, options)));
        drop(pause);
        for (reply, (prompt, options)) in replies.into_iter().zip(&cases).rev() {
            assert_eq!(tokens(reply.unwrap()).0, alone(&model, prompt, options), "{kind} on {device:?}");
        }
    }
}

#[test]
fn the_queue_is_fair_and_a_long_prompt_holds_nobody_up() {
    let model = on_cpu(&granite());
    let (sender, order) = mpsc::channel();
    let pause = model.pause();
    let replies = Vec::from_iter((0..11).map(|index| {
        let mut reply = model.chat().generate(&ids(if index == 0 { 1200 } else { 2 }, index), &seeded(2)).unwrap();
        let sender = sender.clone();
        reply.on_ready(move || _ = sender.send(index));
        assert!(reply.poll().is_pending());
        reply
    }));
    assert_eq!(order.try_iter().count(), 11);
    drop((pause, sender));
    replies.into_iter().for_each(|reply| _ = reply.finish().unwrap());
    let order: Vec<u64> = order.iter().collect();
    assert!((0..11).map(|index| order.iter().position(|&woken| woken == index)).is_sorted());
    assert_eq!(order.last(), Some(&0));
}

#[test]
fn a_dropped_reply_stops_and_a_polled_one_arrives_whole() {
    let model = on_cpu(&granite());
    let mut endless = model.chat().generate(&[1], &seeded(4000)).unwrap();
    let (sender, woken) = mpsc::channel();
    endless.on_ready(move || _ = sender.send(()));
    drop(endless);
    assert!(woken.iter().count() < 4000);

    let mut reply = model.chat().generate(&[1], &seeded(5)).unwrap();
    let (sender, woken) = mpsc::channel();
    reply.on_ready(move || _ = sender.send(()));
    let mut found = Vec::new();
    loop {
        match reply.poll() {
            Poll::Pending => woken.recv().unwrap(),
            Poll::Ready(Some(event)) => found.extend(sampled(event)),
            Poll::Ready(None) => break,
        }
    }
    assert_eq!(found, alone(&model, &[1], &seeded(5)));
}
