//! The command line, on the library's public API alone.

mod bench;
mod check;
mod evaluate;
mod info;
mod input;
mod run;
#[cfg(feature = "server")]
mod serve;
mod setup;
mod shelf;
mod terminal;
mod tune;

use std::env;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use setup::{ModelName, Setup};
use terminal::note;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs mixture-of-experts language models on the GPU. With no command, this is `moebius run`.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::Run,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Subcommand)]
enum Command {
    /// Chat in the terminal, or answer one prompt
    Run(run::Run),
    /// Answer the OpenAI and Anthropic APIs over HTTP, with a chat page
    #[cfg(feature = "server")]
    Serve(serve::Serve),
    /// Download a model, or go on with its download, and print its file
    Pull(ModelName),
    /// Show the models in the caches of moebius, Hugging Face, LM Studio and llama.cpp
    List,
    /// Delete models that moebius fetched
    Rm(shelf::Remove),
    /// Write the logits at every position as little-endian f32
    Logits(evaluate::Logits),
    /// Turn standard input, as plain text, into a JSON array of token ids
    Tokenize(ModelName),
    /// Score a text in chunks of 512 tokens, as llama-perplexity does
    Perplexity(evaluate::Perplexity),
    /// Time prompts and decoding, or the MoE layers alone
    Bench(bench::Bench),
    /// Find the fastest tiles for this model and GPU, and keep them for later runs
    Tune(ModelName),
    /// Show the architecture, formats and sizes, and the adapter with its features
    Info(ModelName),
    /// Test the kernels on this GPU, with no download, and print a report for a bug
    Check(check::Check),
}

fn main() -> ExitCode {
    // Without a desktop session, the Mesa layer that orders adapters prints errors that are none.
    let is_unset = |name| env::var_os(name).is_none();
    if cfg!(target_os = "linux") && ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"].into_iter().all(is_unset)
    {
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("moebius=warn")).init();
    let Cli { command, run, setup } = Cli::parse();
    if command.is_some() && run != run::Run::default() {
        let conflict = clap::error::ErrorKind::ArgumentConflict;
        Cli::command().error(conflict, "the model and a command's options go after the command").exit();
    }
    let outcome = match command.unwrap_or(Command::Run(run)) {
        Command::Run(run) => run.execute(&setup),
        #[cfg(feature = "server")]
        Command::Serve(serve) => serve.execute(&setup),
        Command::Pull(model) => shelf::pull(&model, &setup),
        Command::List => shelf::list(&setup),
        Command::Rm(remove) => remove.execute(&setup),
        Command::Logits(logits) => logits.execute(&setup),
        Command::Tokenize(model) => evaluate::tokenize(&model, &setup),
        Command::Perplexity(perplexity) => perplexity.execute(&setup),
        Command::Bench(bench) => bench.execute(&setup),
        Command::Tune(model) => tune::execute(&model, &setup),
        Command::Check(check) => check.execute(&setup),
        Command::Info(model) => info::execute(&model, &setup),
    };
    match outcome {
        // The reader has had enough, as `head` does.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => ExitCode::SUCCESS,
        Err(error) => {
            note!("error: {error}");
            ExitCode::FAILURE
        }
        Ok(()) => ExitCode::SUCCESS,
    }
}
