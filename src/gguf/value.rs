//! Metadata values: their types, their encoding, and their conversion to Rust types.

use std::fmt;

use super::wire::{Reader, Wire};

const ARRAY_ID: u32 = 9;

macro_rules! value_types {
    ($($variant:ident($type:ty) = $id:literal, $item:ident => $scalar:expr;)*) => {
        /// The value of a metadata key.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($type), "`.")] $variant($type),)*
            /// A list of values of one type.
            Array(Array),
        }

        /// A list of values of one type.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $(#[doc = concat!("A list of `", stringify!($type), "`.")] $variant(Vec<$type>),)*
        }

        $(impl From<$type> for Value {
            fn from(item: $type) -> Self {
                Self::$variant(item)
            }
        }

        impl From<Vec<$type>> for Value {
            fn from(items: Vec<$type>) -> Self {
                Self::Array(Array::$variant(items))
            }
        })*

        impl Value {
            fn scalar(&self) -> Option<Scalar<'_>> {
                match self {
                    $(Self::$variant($item) => Some($scalar),)*
                    Self::Array(_) => None,
                }
            }

            fn scalars(&self) -> Option<Box<dyn ExactSizeIterator<Item = Scalar<'_>> + '_>> {
                match self {
                    $(Self::Array(Array::$variant(items)) => Some(Box::new(items.iter().map(|$item| $scalar))),)*
                    _ => None,
                }
            }

            pub(super) fn read(reader: &mut Reader) -> Result<Self, String> {
                match reader.read()? {
                    $($id => reader.read().map(Self::$variant),)*
                    ARRAY_ID => match reader.read()? {
                        $($id => reader.read::<Vec<$type>>().map(Self::from),)*
                        ARRAY_ID => Err("nested arrays are not supported".into()),
                        other => Err(format!("unknown value type {other}")),
                    },
                    other => Err(format!("unknown value type {other}")),
                }
            }

            pub(super) fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(item) => {
                        u32::write(&$id, out);
                        item.write(out);
                    }
                    Self::Array(Array::$variant(items)) => {
                        ARRAY_ID.write(out);
                        u32::write(&$id, out);
                        items.write(out);
                    })*
                }
            }
        }
    };
}

value_types! {
    U8(u8)         =  0, item => Scalar::Integer((*item).into());
    I8(i8)         =  1, item => Scalar::Integer((*item).into());
    U16(u16)       =  2, item => Scalar::Integer((*item).into());
    I16(i16)       =  3, item => Scalar::Integer((*item).into());
    U32(u32)       =  4, item => Scalar::Integer((*item).into());
    I32(i32)       =  5, item => Scalar::Integer((*item).into());
    F32(f32)       =  6, item => Scalar::Float(*item);
    Bool(bool)     =  7, item => Scalar::Bool(*item);
    String(String) =  8, item => Scalar::Text(item);
    U64(u64)       = 10, item => Scalar::Integer((*item).into());
    I64(i64)       = 11, item => Scalar::Integer((*item).into());
    F64(f64)       = 12, item => Scalar::Float(*item as f32);
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

/// A short form for messages: long texts and lists are cut.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        if let Some(items) = self.scalars() {
            let rest = if items.len() > SHOWN { format!(", … of {}", items.len()) } else { String::new() };
            let shown: Vec<_> = items.take(SHOWN).map(|item| item.to_string()).collect();
            write!(f, "[{}{rest}]", shown.join(", "))?;
        }
        self.scalar().map_or(Ok(()), |item| item.fmt(f))
    }
}

/// A single value, whatever its width in the file.
#[derive(Copy, Clone)]
enum Scalar<'a> {
    Integer(i128),
    Float(f32),
    Bool(bool),
    Text(&'a str),
}

impl fmt::Display for Scalar<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 60;
        match self {
            Self::Integer(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Text(text) if text.len() > SHOWN => write!(f, "{:?}…", &text[..text.floor_char_boundary(SHOWN)]),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

/// A type that metadata can be read as.
pub trait FromValue<'a>: Sized {
    /// What the value has to be, for error messages.
    const EXPECTED: &'static str;

    /// Converts the value, if it is of the right kind and fits.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! conversions {
    ($($type:ty, $expected:literal: $($pattern:pat => $converted:expr),+;)*) => {$(
        const _: () = {
            #[allow(clippy::needless_lifetimes, reason = "only `&'a str` names the lifetime")]
            fn convert<'a>(scalar: Scalar<'a>) -> Option<$type> {
                match scalar {
                    $($pattern => $converted,)+
                    _ => None,
                }
            }

            impl<'a> FromValue<'a> for $type {
                const EXPECTED: &'static str = concat!("a ", $expected);

                fn from_value(value: &'a Value) -> Option<Self> {
                    convert(value.scalar()?)
                }
            }

            impl<'a> FromValue<'a> for Vec<$type> {
                const EXPECTED: &'static str = concat!("a list, each item a ", $expected);

                fn from_value(value: &'a Value) -> Option<Self> {
                    value.scalars()?.map(convert).collect()
                }
            }
        };
    )*};
}

conversions! {
    usize, "non-negative integer": Scalar::Integer(number) => number.try_into().ok();
    u64, "non-negative integer": Scalar::Integer(number) => number.try_into().ok();
    u32, "non-negative 32-bit integer": Scalar::Integer(number) => number.try_into().ok();
    i32, "32-bit integer": Scalar::Integer(number) => number.try_into().ok();
    f32, "number": Scalar::Float(number) => Some(number), Scalar::Integer(number) => Some(number as f32);
    bool, "boolean": Scalar::Bool(flag) => Some(flag), Scalar::Integer(number @ 0..=1) => Some(number == 1);
    &'a str, "string": Scalar::Text(text) => Some(text);
}
