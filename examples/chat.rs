//! Streams one reply from the default model.

use moebius::{Event, Message, Model, ReplyOptions};

fn main() -> moebius::Result<()> {
    let mut chat = Model::open(moebius::DEFAULT_MODEL)?.chat();
    for event in chat.reply(&[Message::user("What is the capital of France?")], &ReplyOptions::default())? {
        if let Event::Text(text) = event? {
            print!("{text}");
        }
    }
    println!();
    Ok(())
}
