//! Models in a local folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::cache::{self, Drawer};
use crate::gguf::{file_names, import, model_in};
use crate::{Error, Progress, Result};

/// The folder's GGUF model, or else the import of its safetensors, which is renewed when they change.
pub fn locate(folder: &Path, cache: &Path, progress: &mut dyn FnMut(Progress), cancel: &AtomicBool) -> Result<PathBuf> {
    if let Some(file) = model_in(folder)? {
        return Ok(file);
    }
    let version = version(folder)?;
    let source = folder.canonicalize().map_err(Error::io(folder))?;
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    let drawer = Drawer::of_import(cache, &source);
    let imports = drawer.folder.join("gguf");
    let target = imports.join(version).join(import::file_name(&name));
    if target.is_file() {
        return Ok(target);
    }

    let lock = drawer.lock(cancel)?;
    // The process that held the lock may have done the work.
    if !target.is_file() {
        let made = lock.scratch.join(import::file_name(&name));
        import::import(folder, &name, &made, progress)?;
        if imports.exists() {
            cache::discard(&imports);
        }
        cache::publish(&made, &target)?;
    }
    Ok(target)
}

/// A fingerprint of the names, sizes and modification times of all that the import reads.
fn version(folder: &Path) -> Result<String> {
    let mut files = file_names(folder)?;
    if !files.iter().any(|file| import::is_weights(file)) {
        return Err(Error::model(folder, "holds neither a GGUF model nor safetensors"));
    }
    if files.contains(import::TEMPLATE_FOLDER) {
        let templates = file_names(&folder.join(import::TEMPLATE_FOLDER))?;
        files.extend(templates.iter().map(|file| format!("{}/{file}", import::TEMPLATE_FOLDER)));
    }
    let stamps = files.iter().filter(|file| import::is_input(file)).map(|file| {
        let path = folder.join(file);
        fs::metadata(&path).and_then(|found| Ok((file, found.len(), found.modified()?))).map_err(Error::io(&path))
    });
    Ok(cache::fingerprint((env!("CARGO_PKG_VERSION"), stamps.collect::<Result<Vec<_>>>()?)))
}

#[cfg(test)]
mod tests {
    use tempfile::tempdir;

    use super::*;
    use crate::gguf::Gguf;
    use crate::gguf::import::sample;

    /// The located file, and whether it had to be imported.
    fn located(name: &Path, cache: &Path) -> (PathBuf, bool) {
        let mut imported = false;
        let file = crate::source::locate(name.to_str(), cache, &mut |report| imported = report.done == report.total);
        (file.unwrap(), imported)
    }

    #[test]
    fn a_checkpoint_is_imported_once_until_it_changes() {
        let (source, cache) = (tempdir().unwrap(), tempdir().unwrap());
        let source = source.path().join("my model");
        sample::write(&source);
        let (first, imported) = located(&source, cache.path());
        assert!(imported);
        fs::write(source.join("notes.txt"), "irrelevant").unwrap();
        assert_eq!(located(&source.join("model.safetensors"), cache.path()), (first.clone(), false));

        let litter = Drawer::of_import(cache.path(), &source.canonicalize().unwrap()).folder.join("partial");
        fs::create_dir(&litter).unwrap();
        fs::write(litter.join("killed.partial"), "").unwrap();
        fs::write(source.join("chat_template.jinja"), "new").unwrap();
        let (second, imported) = located(&source, cache.path());
        assert!(imported && !first.exists() && !litter.exists());
        assert_eq!(Gguf::open(&second).unwrap().required::<&str>("tokenizer.chat_template").unwrap(), "new");

        let listed = crate::shelf::list(cache.path());
        assert_eq!(Vec::from_iter(listed.iter().map(|model| model.file.as_ref())), [Some(&second)]);
        crate::shelf::remove(source.to_str().unwrap(), cache.path()).unwrap_err();
        crate::shelf::remove(&listed[0].name, cache.path()).unwrap();
        assert!(!second.exists() && source.join("model.safetensors").exists());
    }

    #[test]
    fn concurrent_callers_share_one_import() {
        let (source, cache) = (tempdir().unwrap(), tempdir().unwrap());
        sample::write(&source.path().join("m"));
        let results = std::thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(|| located(&source.path().join("m"), cache.path())));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(results.iter().filter(|(_, imported)| *imported).count(), 1);
        assert!(results.iter().all(|(file, _)| Gguf::open(file).is_ok()));
    }

    #[test]
    fn a_gguf_model_is_used_in_place() {
        let (folder, cache) = (tempdir().unwrap(), tempdir().unwrap());
        let error = locate(folder.path(), cache.path(), &mut |_| {}, &AtomicBool::new(false)).unwrap_err();
        assert!(error.to_string().contains("neither a GGUF model nor safetensors"), "{error}");
        let file = folder.path().join("m.gguf");
        fs::write(&file, "").unwrap();
        assert_eq!(located(folder.path(), cache.path()), (file, false));
    }
}
