//! The little-endian encoding of a header's numbers, strings and lists.

/// The most that a file's metadata and tensor directory may take up. A large vocabulary needs about 11 MiB.
pub const MAX_HEADER_BYTES: usize = 128 << 20;

/// Reads a header from the start of a file, and never past its end.
pub struct Reader<'a> {
    file: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a [u8], position: usize) -> Self {
        Self { file, position }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn read<T: Wire>(&mut self) -> Result<T, String> {
        T::read(self)
    }

    /// Reads the length of a list, and checks that the file has room for it, before anything is allocated.
    fn length(&mut self, item_bytes: usize) -> Result<usize, String> {
        let length = usize::try_from(self.read::<u64>()?).unwrap_or(usize::MAX);
        self.end_of(length.saturating_mul(item_bytes))?;
        Ok(length)
    }

    fn end_of(&self, bytes: usize) -> Result<usize, String> {
        match self.position.saturating_add(bytes) {
            end if end > self.file.len() => Err("the file is truncated or damaged: it ends inside its header".into()),
            end if end > MAX_HEADER_BYTES => Err(format!("the header is over {} MiB", MAX_HEADER_BYTES >> 20)),
            end => Ok(end),
        }
    }

    fn take(&mut self, bytes: usize) -> Result<&'a [u8], String> {
        let start = self.position;
        self.position = self.end_of(bytes)?;
        Ok(&self.file[start..self.position])
    }
}

/// A type with an encoding in GGUF headers.
pub trait Wire: Sized {
    /// The size of the shortest encoding.
    const MIN_BYTES: usize;

    fn read(reader: &mut Reader) -> Result<Self, String>;

    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            const MIN_BYTES: usize = size_of::<Self>();

            fn read(reader: &mut Reader) -> Result<Self, String> {
                Ok(Self::from_le_bytes(bytemuck::pod_read_unaligned(reader.take(Self::MIN_BYTES)?)))
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Wire for bool {
    const MIN_BYTES: usize = 1;

    fn read(reader: &mut Reader) -> Result<Self, String> {
        Ok(reader.read::<u8>()? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Wire for String {
    const MIN_BYTES: usize = 8;

    /// Invalid UTF-8 becomes U+FFFD: a stray byte in a description or an unused token does not spoil a model.
    fn read(reader: &mut Reader) -> Result<Self, String> {
        let length = reader.length(1)?;
        Ok(Self::from_utf8_lossy(reader.take(length)?).into_owned())
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Wire> Wire for Vec<T> {
    const MIN_BYTES: usize = 8;

    fn read(reader: &mut Reader) -> Result<Self, String> {
        (0..reader.length(T::MIN_BYTES)?).map(|_| reader.read()).collect()
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        self.iter().for_each(|item| item.write(out));
    }
}
