//! Reads a model's keys and tensors, and remembers which, so that none is silently ignored.

mod linear;
mod unread;

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

pub use linear::Linear;

use crate::gguf::{FromValue, Gguf, Tensor, Value};
use crate::graph::{Matrix, Vector};
use crate::{Error, Result};

/// No product of three sizes overflows.
const MAX_SIZE: usize = 1 << 20;

/// Keys are named without the architecture, and tensors without the current block.
pub struct Reader<'a> {
    pub gguf: &'a Gguf,
    architecture: &'static str,
    /// `blk.N.`, or nothing.
    block: String,
    /// The full names of keys and tensors.
    read: RefCell<HashSet<String>>,
}

impl<'a> Reader<'a> {
    pub fn new(gguf: &'a Gguf, architecture: &'static str) -> Self {
        Self { gguf, architecture, block: String::new(), read: RefCell::default() }
    }

    pub fn enter(&mut self, layer: usize) {
        self.block = format!("blk.{layer}.");
    }

    pub fn leave(&mut self) {
        self.block.clear();
    }

    fn note(&self, name: String) -> String {
        self.read.borrow_mut().insert(name.clone());
        name
    }

    fn key(&self, key: &str) -> String {
        self.note(format!("{}.{key}", self.architecture))
    }

    pub fn key_error(&self, key: &str, cause: impl Display) -> Error {
        self.gguf.error(format!("key {} {cause}", self.key(key)))
    }

    pub fn optional<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.gguf.optional(&self.key(key))
    }

    pub fn required<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.gguf.required(&self.key(key))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_up_to(key, MAX_SIZE)
    }

    pub fn size_up_to(&self, key: &str, most: usize) -> Result<usize> {
        self.bounded(key, self.required(key)?, most)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        self.bounded(key, self.optional(key)?.unwrap_or(default), MAX_SIZE)
    }

    /// Checks the size that `key` gave.
    pub fn bounded(&self, key: &str, size: usize, most: usize) -> Result<usize> {
        if !(1..=most).contains(&size) {
            return Err(self.key_error(key, format!("is {size}, but must be 1 to {most}")));
        }
        Ok(size)
    }

    /// A positive number. Files write 0 for "not set".
    pub fn factor(&self, key: &str) -> Result<Option<f32>> {
        match self.optional::<f32>(key)? {
            None | Some(0.0) => Ok(None),
            Some(factor) if factor > 0.0 && factor.is_finite() => Ok(Some(factor)),
            Some(factor) => Err(self.key_error(key, format!("is {factor}, but must be a positive number"))),
        }
    }

    pub fn is_list(&self, key: &str) -> bool {
        matches!(self.gguf.get(&self.key(key)), Some(Value::Array(_)))
    }

    /// The first `count` items of a list, or a single value as often.
    pub fn list<T: FromValue<'a> + Clone>(&self, key: &str, count: usize) -> Result<Option<Vec<T>>>
    where
        Vec<T>: FromValue<'a>,
    {
        if !self.is_list(key) {
            return Ok(self.optional::<T>(key)?.map(|item| vec![item; count]));
        }
        let items: Vec<T> = self.required(key)?;
        let first = items.get(..count).ok_or_else(|| self.key_error(key, format!("must have {count} items")))?;
        Ok(Some(first.to_vec()))
    }

    /// A tensor that may be absent. Asking counts as reading it.
    pub fn find(&self, name: &str) -> Option<&'a Tensor> {
        self.gguf.tensor(&self.note(format!("{}{name}", self.block)))
    }

    pub fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.find(name).ok_or_else(|| self.gguf.error(format!("tensor {}{name} is missing", self.block)))
    }

    /// Whether `name.weight` exists.
    pub fn has(&self, name: &str) -> bool {
        self.gguf.tensor(&format!("{}{name}.weight", self.block)).is_some()
    }

    /// The shape of `name.weight`.
    pub fn shape(&self, name: &str) -> Result<[usize; 4]> {
        Ok(self.tensor(&format!("{name}.weight"))?.shape)
    }

    fn shape_error(&self, tensor: &Tensor, expected: &[usize]) -> Error {
        let found = &tensor.shape[..=tensor.shape.iter().rposition(|&size| size > 1).unwrap_or(0)];
        self.gguf.error(format!("tensor {} has the shape {found:?}, but must have {expected:?}", tensor.name))
    }

    /// `name.weight`, which must have this shape.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let tensor = self.tensor(&format!("{name}.weight"))?;
        let (sizes, padding) = tensor.shape.split_at(shape.len());
        if sizes != shape || padding.iter().any(|&size| size != 1) {
            return Err(self.shape_error(tensor, shape));
        }
        Ok(Matrix::whole(tensor.clone()))
    }

    /// A tensor of `length` numbers, in any shape.
    pub fn vector(&self, name: &str, length: usize) -> Result<Vector> {
        let tensor = self.tensor(name)?;
        if tensor.shape.iter().product::<usize>() != length {
            return Err(self.shape_error(tensor, &[length]));
        }
        let mut numbers = vec![0.0; length];
        tensor.format.decode(tensor.bytes(), &mut numbers);
        Ok(numbers.into())
    }

    pub fn optional_vector(&self, name: &str, length: usize) -> Result<Option<Vector>> {
        self.find(name).map(|_| self.vector(name, length)).transpose()
    }

    /// `name.weight` as `[channel][tap]`.
    pub fn taps(&self, name: &str, taps: usize, channels: usize) -> Result<Vector> {
        self.matrix(name, &[taps, channels])?;
        self.vector(&format!("{name}.weight"), taps * channels)
    }
}
