//! Makes a template pay for its work before it is done.
//!
//! minijinja charges fuel for the slots of a list, not for what they hold. A list that holds another twice, 60
//! levels deep, is nearly free to build and takes for ever to join, compare or hash. So the compiled template gets
//! extra instructions, which charge for the whole of an operand before anything walks it.

use std::collections::BTreeMap;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::value::{Rest, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, State, Value};

use super::jinja::failure;

const MAX_SOURCE_BYTES: usize = 256 << 10;
/// Of operators in one tag, and of `elif`s. The compiler recurses once for each.
const MAX_CHAIN: usize = 256;
/// As deep as `serde_json` reads.
const MAX_DEPTH: usize = 128;
const BYTES_PER_FUEL: u64 = 64;

/// Filters and tests that look only at the surface of a value, or charge for themselves.
const SHALLOW: &str = "count d default first items last length list string tojson \
                       boolean defined false float integer iterable mapping none number sequence true undefined";

/// The filters that the added instructions call. No template can spell their names.
const PAY: &str = "#pay";
const PAY_FOR_PAIRS: &str = "#pairs";
const PAY_FOR_LOOKUP: &str = "#lookup";
const PAY_FOR_METHOD: &str = "#method";
const SETTLE: &str = "#settle";
const FREEZE: &str = "#freeze";

/// Call last, since it wraps the functions that are there.
pub(super) fn install(jinja: &mut Environment<'static>) {
    jinja.add_filter(PAY, |state: &State, operands: Value| pay(state, &operands).map(|_| operands));
    jinja.add_filter(PAY_FOR_PAIRS, |state: &State, operands: Value| pay_for_pairs(state, operands, None));
    jinja.add_filter(PAY_FOR_LOOKUP, |state: &State, operands: Value| pay_for_pairs(state, operands, Some(1)));
    jinja.add_filter(PAY_FOR_METHOD, |state: &State, operands: Value| pay_for_pairs(state, operands, Some(0)));
    jinja.add_filter(SETTLE, settle);
    jinja.add_filter(FREEZE, |state: &State, operands: Value| {
        let value = operands.get_item_by_index(0)?;
        is_container(&value).then(|| pay(state, &value)).transpose()?;
        Ok::<_, Error>(vec![frozen(value)?, operands.get_item_by_index(1)?])
    });
    let functions = Vec::from_iter(jinja.globals().map(|(name, function)| (name.to_owned(), function)));
    for (name, function) in functions {
        jinja.add_function(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            arguments.iter().try_for_each(|argument| pay(state, argument).map(drop))?;
            function.call(state, &arguments.into_values())
        });
    }
}

/// A template, compiled and metered.
pub(super) struct Program<'a> {
    main: Instructions<'a>,
    blocks: BTreeMap<&'a str, Instructions<'a>>,
}

impl<'a> Program<'a> {
    pub fn compile(jinja: &Environment, source: &'a str) -> Result<Self, Error> {
        const NAME: &str = "chat_template";
        check_size(jinja, source)?;
        let mut generator = CodeGenerator::new(NAME, source);
        generator.compile_stmt(&machinery::parse(source, NAME, jinja.syntax().clone())?);
        let (main, blocks) = generator.finish();
        Ok(Self { main: metered(&main), blocks: blocks.iter().map(|(&name, block)| (name, metered(block))).collect() })
    }

    pub fn render(&self, jinja: &'a Environment<'a>, context: Value) -> Result<String, Error> {
        let mut text = String::new();
        let output = &mut machinery::make_string_output(&mut text);
        machinery::eval(jinja, &self.main, context, &self.blocks, output, AutoEscape::None)?;
        Ok(text)
    }
}

fn check_size(jinja: &Environment, source: &str) -> Result<(), Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(failure(format!("it is over {} KiB long", MAX_SOURCE_BYTES >> 10)));
    }
    let (mut operators, mut branches) = (0, 0);
    for token in machinery::tokenize(source, false, jinja.syntax().clone()) {
        match token?.0 {
            Token::BlockStart | Token::VariableStart => operators = 0,
            Token::Ident("elif") => branches += 1,
            Token::Ident("and" | "or" | "not" | "if" | "in" | "is") => operators += 1,
            Token::Ident(_) | Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Comma | Token::Colon => {}
            _ => operators += 1,
        }
        if operators.max(branches) > MAX_CHAIN {
            return Err(failure(format!("it has over {MAX_CHAIN} `elif`s, or as many operators in one tag")));
        }
    }
    Ok(())
}

fn metered<'a>(plain: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;
    let mut metered = Instructions::new(plain.name(), plain.source());
    let mut moved = Vec::new();
    let mut length = 0;
    for (at, instruction) in (0..).map_while(|at| Some((at, plain.get(at)?))) {
        moved.push(length);
        let call = |filter| ApplyFilter(filter, Some(1), !0);
        let before = toll(instruction).map(|(filter, operands)| {
            // Unpacking leaves a count on the stack, which only an instruction without one of its own wants.
            [BuildList(operands), call(filter), UnpackLists(1)].into_iter().chain(operands.map(|_| DiscardTop))
        });
        let after = matches!(instruction, Slice | Add | Mul | ApplyFilter(..) | CallMethod(..)).then(|| call(SETTLE));
        for step in before.into_iter().flatten().chain([instruction.clone()]).chain(after) {
            length = 1 + metered.add_with_line(step, plain.get_line(at).unwrap_or(0) as u16);
        }
    }
    moved.push(length);
    for at in 0..length {
        if let Some(
            Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | Iterate(target)
            | BuildMacro(_, target, _),
        ) = metered.get_mut(at)
        {
            // A `break` in a macro or a call block is left without a target, and ends it.
            *target = moved.get(*target as usize).copied().unwrap_or(length);
        }
    }
    metered
}

/// The filter that an instruction's operands must pass, and their number unless that is on the stack.
fn toll(instruction: &Instruction) -> Option<(&'static str, Option<usize>)> {
    use Instruction::*;
    Some(match *instruction {
        Eq | Ne | Lt | Lte | Gt | Gte | CompareAndPreserve(_) | StringConcat => (PAY, Some(2)),
        In => (PAY_FOR_LOOKUP, Some(2)),
        GetItem => (PAY, Some(1)),
        BuildList(count) | BuildTuple(count) => (PAY, count),
        BuildMap(pairs) | BuildKwargs(pairs) => (PAY, Some(2 * pairs)),
        MergeKwargs(count) => (PAY, Some(count)),
        SetAttr(_) => (FREEZE, Some(2)),
        ApplyFilter(name, ..) | PerformTest(name, ..) if SHALLOW.split(' ').any(|shallow| shallow == name) => {
            return None;
        }
        ApplyFilter(_, count, _) | PerformTest(_, count, _) => (PAY_FOR_PAIRS, count.map(usize::from)),
        CallMethod(_, count) => (PAY_FOR_METHOD, count.map(usize::from)),
        _ => return None,
    })
}

/// Charges for everything that a value holds, and returns that cost.
pub(super) fn pay(state: &State, value: &Value) -> Result<u64, Error> {
    pay_at_depth(state, value, 0)
}

fn pay_at_depth(state: &State, value: &Value, depth: usize) -> Result<u64, Error> {
    if depth > MAX_DEPTH {
        return Err(failure("a value is nested too deeply"));
    }
    if !is_container(value) {
        return pay_for_bytes(state, value.as_bytes().map_or(0, <[u8]>::len));
    }
    let mut cost = 0;
    for item in value.try_iter()? {
        let entry = (value.kind() == ValueKind::Map).then(|| value.get_item(&item)).transpose()?;
        for part in std::iter::once(item).chain(entry) {
            state.consume_fuel(1)?;
            cost += 1 + pay_at_depth(state, &part, depth + 1)?;
        }
    }
    Ok(cost)
}

pub(super) fn pay_for_bytes(state: &State, bytes: usize) -> Result<u64, Error> {
    let cost = bytes as u64 / BYTES_PER_FUEL;
    state.consume_fuel(cost).map(|()| cost)
}

/// For work such as `strip`, which may hold each part of one operand against each part of the others. A dictionary
/// at the position `indexed` is only looked into.
fn pay_for_pairs(state: &State, operands: Value, indexed: Option<usize>) -> Result<Value, Error> {
    let (mut first, mut others) = (0, 0);
    for (position, operand) in operands.try_iter()?.enumerate() {
        if indexed != Some(position) || operand.kind() != ValueKind::Map {
            *if position == 0 { &mut first } else { &mut others } += pay(state, &operand)?;
        }
    }
    // Searching takes no longer than reading both.
    if indexed != Some(1) {
        state.consume_fuel(first.saturating_mul(others))?;
    }
    Ok(operands)
}

/// Makes a lazy sequence a list, so that none is built on another without end.
fn settle(state: &State, value: Value) -> Result<Value, Error> {
    if value.kind() != ValueKind::Iterable {
        return Ok(value);
    }
    let items = value.try_iter()?.checked().map(|item| state.consume_fuel(1).and(item));
    items.collect::<Result<Vec<_>, _>>().map(Value::from)
}

/// A copy that no assignment can change, so that namespaces form no chain or circle.
fn frozen(value: Value) -> Result<Value, Error> {
    if !is_container(&value) {
        return Ok(value);
    }
    let items = value.try_iter()?;
    if value.kind() == ValueKind::Map {
        let pairs = items.map(|key| Ok((frozen(key.clone())?, frozen(value.get_item(&key)?)?)));
        return pairs.collect::<Result<Vec<_>, Error>>().map(Value::from_pairs);
    }
    let items = items.map(frozen).collect::<Result<Vec<_>, _>>()?;
    Ok(if value.downcast_object_ref::<Tuple>().is_some() { Tuple::from(items).into() } else { items.into() })
}

fn is_container(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Map | ValueKind::Seq | ValueKind::Iterable)
}
